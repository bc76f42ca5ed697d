"""The user's own modules, which the ranks import for themselves and which must still be the same as the notebook's.

`tracking` finds them, `reloading` follows the notebook's reloads, `shipping_out` and `shipping_in` take their files to
other machines, and `module_variables` names the data in them that a cell shares.
"""
