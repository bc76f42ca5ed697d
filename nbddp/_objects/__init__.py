"""Moves variables between processes and keeps their identity. Runs in the kernel, on ranks and in exported scripts.

A `Scan` turns what has changed in one process's `Table` into records, and a `Patch` applies them to another's, in
place. Both leave each object to its handler, which `dispatch` chooses among the `kinds`. No framework is known here.
"""

#: Modules that register more kinds when they are imported. `dispatch` imports them once the process has torch.
#: The package's own `__init__` fills this, so it holds in any process that can scan or patch.
extensions: list[str] = []
