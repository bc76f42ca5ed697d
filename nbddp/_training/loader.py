"""Where pickles from release 0.1.0 look for what `prepare` makes of a loader."""

from nbddp._training.data.prepared_loader import PreparedLoader

__all__ = ["PreparedLoader"]
