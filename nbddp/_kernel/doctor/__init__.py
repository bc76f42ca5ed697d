"""`%ddp doctor`: checks of this machine, its libraries and a real pool. Runs in the kernel or at the command line.

It leaves the notebook's ranks, variables and settings as they are, and starts no CUDA in its own process.
"""
