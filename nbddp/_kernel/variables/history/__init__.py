"""Where a run and the notebook's plain cells have both had a go at the variables: after a background run, and in undo."""
