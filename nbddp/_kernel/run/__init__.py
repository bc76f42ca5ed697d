"""One run on the ranks, from its start to its result."""
