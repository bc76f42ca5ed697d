"""One module for each family of objects: how to take one apart, make one, and patch one in place.

They run wherever objects are scanned or patched, and see the engine only through the protocols in `base`.
"""
