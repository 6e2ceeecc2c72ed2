"""Hooks: users' functions that replace activations inside the compiled programs.

`names.py` has the activations' names, `sites.py` finds them in a program, and `wiring.py` puts the
users' functions there.
"""
