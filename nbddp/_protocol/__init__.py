"""Messages between the kernel, the supervisors and the ranks, and the channels that carry them."""
