"""What is behind `nbddp.script`: it gives a script's processes the semantics of a notebook and its ranks."""
