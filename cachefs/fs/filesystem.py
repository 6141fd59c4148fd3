"""All that an engine may call."""

from __future__ import annotations

from typing import NamedTuple

from cachefs.fs.namespace import Namespace
from cachefs.fs.operations import Operations
from cachefs.fs.reading import Reading
from cachefs.fs.writing import Writing


class Filesystem(NamedTuple):
    operations: Operations
    reading: Reading
    writing: Writing
    namespace: Namespace
