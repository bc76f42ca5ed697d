"""Turns a notebook into a script. Nothing here runs the notebook's code; `runtime` serves the script when it runs."""
