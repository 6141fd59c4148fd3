"""Mixes every fault on one mount whose clients check every byte: `python -m tools.soak`.

The tests of single faults use the same clients and the same disk.
"""
