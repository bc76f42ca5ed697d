"""What a write means for each rank. Pure, and the same for a pool and for an exported script."""
