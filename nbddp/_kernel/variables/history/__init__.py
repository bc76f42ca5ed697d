"""Where a run and the notebook's plain cells have both changed variables: after a background run, and in undo."""
