"""The supervisor: one per machine, it owns the processes there and never unpickles. Nothing here imports torch."""
