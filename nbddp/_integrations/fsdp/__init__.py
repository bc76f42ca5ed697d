"""FSDP2 and tensor parallelism: a sharded model comes back whole, and is sharded again on new ranks."""
