"""One module for each command. Its docstring is its help, `add_flags` declares its flags, and `run` does its work.

A module imports torch only inside `run`, once the arguments have been checked.
"""
