"""Training helpers. They work alike on a rank, in a plain cell and under torchrun."""
