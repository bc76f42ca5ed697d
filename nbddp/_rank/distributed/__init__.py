"""A rank's process groups: making and breaking them, and seeing what the rank waits in."""
