"""State that belongs to a process rather than to a variable: directory, environment, flags, seeds and preferences.

`setting_table` has a row for each setting. `kernel_side` and `rank_state` keep the two ends of a pool in step by that
table, so a new setting needs its row and nothing else.
"""
