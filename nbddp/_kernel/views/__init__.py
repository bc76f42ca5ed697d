"""What the user sees of a run. Runs in the kernel. Views only read its board and follow its events."""
