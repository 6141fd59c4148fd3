"""The benchmark: drives the `cachefs` command as a user would, beside its baselines, in one run.

`scenarios/` holds what is measured, a module per family; the other modules are the apparatus.
docs/performance.md describes the method.
"""


class BenchError(Exception):
    """A measurement could not be made, or would have been wrong. The message is for a person."""
