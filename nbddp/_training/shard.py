"""Where pickles from release 0.1.0 look for `shard`, and for what it makes of a loader."""

from nbddp._training.data.shards import ShardedLoader, shard

__all__ = ["ShardedLoader", "shard"]
