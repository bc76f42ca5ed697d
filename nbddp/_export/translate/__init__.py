"""Turns a notebook into a script, in the exporting process. Nothing here runs the notebook's code."""
