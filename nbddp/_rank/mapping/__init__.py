"""A rank's side of `nbddp.map`."""
