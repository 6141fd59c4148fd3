"""How a block is known to the server, and encoded for it.

The key is a digest of all that decides the bytes, so an entry never needs invalidating. The value
is a record of the local store, with a stamp taken from the digest: damage, and a value that belongs
under another key, fail its checksums alike.
"""

from __future__ import annotations

import hashlib
import os
import struct
from typing import NamedTuple

from cachefs.attrs import Attrs
from cachefs.store.record import Codec, DamagedError

KEY_PREFIX = b"cachefs:1:"  # the number changes with the digest's input or the record's format

_NUMBERS = struct.Struct("<QQqqQQ")


class Entry(NamedTuple):
    digest: bytes
    block: range  # of the file's bytes

    @classmethod
    def of(cls, dataset: str, path: bytes, attrs: Attrs, block: range) -> Entry:
        numbers = _NUMBERS.pack(attrs.ino, *attrs.version, block.start, block.stop)
        identity = numbers + os.fsencode(dataset) + b"\0" + path
        return cls(hashlib.blake2b(identity, digest_size=16).digest(), block)

    @property
    def key(self) -> bytes:
        return KEY_PREFIX + self.digest.hex().encode()

    def encode(self, codec: Codec, data: bytes) -> bytes:
        return codec.encode(data, self._stamp, self.block.start)

    def decode(self, codec: Codec, value: object) -> bytes:
        """The block, out of whatever the server sent. Raises DamagedError."""
        if not isinstance(value, bytes):
            raise DamagedError
        start, stop = self.block.start, self.block.stop
        return b"".join(codec.decode(memoryview(value), self._stamp, start, stop, start, stop))

    @property
    def _stamp(self) -> int:
        return int.from_bytes(self.digest[:8], "little")
