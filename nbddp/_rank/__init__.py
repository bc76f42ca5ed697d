"""The fork server and the ranks. A rank outlives its cells, and answers each with one report unless it dies.

`fork_server` and `startup` make the process, `rank` takes the kernel's orders, and `cell_runner` runs a cell. Beside
it, `steering` and `interrupts` end a cell early, and `heartbeat` tells how it goes.
"""
