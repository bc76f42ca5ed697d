"""Messages between the kernel, the supervisors and the ranks, and the channels that carry them.

It runs in all of them, and never imports torch. Nodes must have these very files: see `_node.bootstrap._protocol`.
"""
