"""What `prepare` makes of a model on a rank: DDP whose gradients are those of one process."""
