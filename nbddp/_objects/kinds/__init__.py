"""One module per family of objects: how to take one apart, make one, and patch one in place."""
