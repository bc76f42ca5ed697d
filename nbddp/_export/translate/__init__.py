"""Writes a notebook as a script, in the exporting process. It runs none of the code, and never imports torch."""
