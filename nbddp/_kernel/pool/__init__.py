"""The ranks and their nodes, as the kernel holds them. Nothing here knows of variables or of cells."""
