"""What `prepare` makes of a model: DDP whose gradients are those of one process."""
