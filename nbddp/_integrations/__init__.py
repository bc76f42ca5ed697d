"""One file or folder for each framework, with all that nbddp knows of it."""
