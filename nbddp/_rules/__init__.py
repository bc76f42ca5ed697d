"""What a write means for each rank. The same rules serve a pool, in the kernel, and an exported script.

Nothing here does I/O, starts a process or imports torch, and nothing here changes an object of the user's: records go
in, the ledger is updated, and notices come out as text.
"""
