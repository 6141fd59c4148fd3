"""Finds out whether a machine is set up for cachefs, and whether a cache would help it."""
