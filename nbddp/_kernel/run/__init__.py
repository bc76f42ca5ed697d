"""One run of code on the ranks: its state, its events and its result. Runs in the kernel, and knows no view."""
