"""The ranks and their nodes, as the kernel holds them. Nothing here knows of variables or of cells.

Any thread may drive a pool, one at a time: nothing here installs a signal handler, and no process ends with the thread
that started it.
"""
