"""Where pickles from release 0.1.0 look for what `share` makes of a list."""

from nbddp._objects.shared_data import Records

__all__ = ["Records"]
