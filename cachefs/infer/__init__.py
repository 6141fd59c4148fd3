"""Finds a loader's shuffle from its first opens, and turns it into plans.

`twister`, `shuffles`, `evidence`, `search` and `unseeded` are arithmetic. `trails`, `samples`,
`lists`, `tracks` and `finder` apply it to a mount, in an idle process that `process` starts.
`inference`, `inbox` and `service` are the keeper's end.
"""
