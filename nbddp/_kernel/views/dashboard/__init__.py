"""The table of ranks and the curves: live while a cell runs, and static once it has ended."""
