"""`gather`, `mean`, `sync` and `first`, and the exchange that they are built on. Every rank calls them, in one order.

Pickles from release 0.1.0 look for the four here.
"""

from nbddp._training.collectives.operations import first, gather, mean, sync

__all__ = ["first", "gather", "mean", "sync"]
