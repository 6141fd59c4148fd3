"""A plain folder that stands in for a mount, so that indexes are read with no daemon."""

import os
from dataclasses import dataclass

from cachefs.channel import Mount, unpack_paths
from cachefs.orders.lists.feed import only_files
from cachefs.orders.lists.reader import Index
from cachefs.orders.lists.reading import Options
from cachefs.orders.lists.view import View, encode


def make_files(root, paths):
    for path in paths:
        target = os.path.join(os.fsencode(root), encode(path))
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "wb") as file:
            file.write(encode(path))


@dataclass
class Result:
    paths: list
    missing: list  # the first few
    counts: dict
    notes: list


class Origin:
    def __init__(self, scratch):
        self.scratch = scratch
        self.root = scratch / "origin"
        self.root.mkdir()
        self.mountpoint = scratch / "fast"
        self.mountpoint.symlink_to(self.root)
        self.probed = []
        self.view = View(Mount(str(self.mountpoint), str(self.root), "", 1), self.probe)

    def add(self, paths):
        make_files(self.root, paths)
        return list(paths)

    def probe(self, blob):
        paths = unpack_paths(blob)
        self.probed += paths
        return b"".join(map(self._kind, paths))

    def _kind(self, path):
        assert not path or not {b"", b".", b".."} & set(path.split(b"/")), path
        root = os.fsencode(self.root)
        full = os.path.join(root, path)
        if not os.path.exists(full):
            return b"-"
        if not (os.path.realpath(full) + b"/").startswith(root + b"/"):
            return b"l"
        return b"d" if os.path.isdir(full) else b"f"

    def write(self, content, at=None):
        """An index outside the origin, or `at` a path in it."""
        file = self.root / at if at else self.scratch / "index"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encode(content) if isinstance(content, str) else content)
        return file

    def read(self, content, at=None, **options):
        """What `warm --dry-run` would find."""
        return self.read_file(self.write(content, at), **options)

    def read_file(self, file, **options):
        notes = []
        with Index(str(file)) as index:
            batches = index.paths(self.view, Options.parse(**options), notes.append)
            paths = [p for batch in only_files(self.view, batches, index.tally) for p in batch]
        return Result(paths, index.tally.examples["missing"], dict(index.tally.counts), notes)
