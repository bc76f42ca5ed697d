"""torch's insides, one subsystem a file. No other package names anything private of torch's."""
