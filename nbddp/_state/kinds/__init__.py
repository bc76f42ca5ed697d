"""Import paths that pickles from release 0.1.0 name."""
