"""Runs on each rank, and splits loaders and data so that the ranks together see what one process would."""
