"""One file or folder for each framework, with all that nbddp knows of it. None of them imports its framework.

To add one, write a module with a `Framework` in it, and list that in `registry.FRAMEWORKS`. `trainers` and `prepared`
have the kinds of object that frameworks have in common.
"""
