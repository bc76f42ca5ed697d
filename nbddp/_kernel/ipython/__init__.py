"""All that knows of IPython: the magics, the source of a cell, and the watch over plain cells."""
