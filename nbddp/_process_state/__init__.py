"""State that belongs to a process rather than to a variable: directory, environment, flags and seeds."""
