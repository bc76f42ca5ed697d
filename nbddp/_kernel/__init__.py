"""All that runs in the notebook's kernel, or in the script that calls `launch`. It never starts CUDA.

From the top: `ipython` and `api` are the ways in, `session` joins the parts, `views` draw, `advice` explains, `run`
runs one cell, `variables` shares the notebook's values, and `pool` keeps the ranks.
"""
