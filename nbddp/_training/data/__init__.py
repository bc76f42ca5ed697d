"""Splits loaders and data among the ranks, so that together they see what one process would."""
