"""The kernel's side: the magics, the pool and the life of a cell."""
