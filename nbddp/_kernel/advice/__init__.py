"""The words for what went wrong, or is about to: where, why, and what to do. Runs in the kernel."""
