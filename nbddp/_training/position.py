"""Where pickles from release 0.1.0 look for `rank` and its siblings."""

from nbddp._training.global_rank import local_rank, rank, world_size

__all__ = ["local_rank", "rank", "world_size"]
