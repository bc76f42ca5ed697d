"""Moves variables between processes and keeps their identity. Runs in the kernel and on the ranks."""
