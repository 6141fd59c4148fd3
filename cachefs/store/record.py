"""How one block of a file is encoded as a value.

A record is a run of pieces, each of up to 64 KiB of the file behind its own checksum, so that a
small read verifies little. The checksum is seeded with the content's stamp and the piece's offset
in the file: bytes of another file, version or place fail it just as damaged ones do.
"""

from __future__ import annotations

import struct

import zstandard
from xxhash import xxh3_64_intdigest

PIECE_BYTES = 64 << 10
PIECE_HEADER = struct.Struct("<IQ")  # stored length (shorter than the piece: zstd), checksum
PIECE_STRIDE = PIECE_HEADER.size + PIECE_BYTES

Buffer = bytes | memoryview

_SAMPLE_BYTES = 4096
_WORTHWHILE_RATIO = 0.9
_U64 = (1 << 64) - 1


class DamagedError(Exception):
    """Stored bytes are not what was written."""


def plain_length(length: int) -> int:
    """The length of the record for a block of `length` bytes, if no piece is compressed."""
    return length + PIECE_HEADER.size * -(-length // PIECE_BYTES)


class Codec:
    """Encodes and decodes records. Use one from one thread at a time."""

    def __init__(self, compress: bool = False) -> None:
        self._compressor = zstandard.ZstdCompressor(level=1) if compress else None
        self._decompressor = zstandard.ZstdDecompressor()

    def encode(self, data: bytes, stamp: int, offset: int) -> bytes:
        """The record for the block `data`, which lies at `offset` in its file."""
        view, parts = memoryview(data), []
        # A sample spares JPEG and video the attempt. Below a page there is no space to win.
        middle = max(0, (len(data) - _SAMPLE_BYTES) // 2)
        sample = view[middle : middle + _SAMPLE_BYTES]
        compress = len(data) >= _SAMPLE_BYTES and self._squeezed(sample) is not sample
        for start in range(0, len(data), PIECE_BYTES):
            piece: Buffer = view[start : start + PIECE_BYTES]
            if compress:
                piece = self._squeezed(piece)
            checksum = xxh3_64_intdigest(piece, (stamp + offset + start) & _U64)
            parts += [PIECE_HEADER.pack(len(piece), checksum), piece]
        return b"".join(parts)

    def decode(
        self, pieces: memoryview, stamp: int, offset: int, limit: int, start: int, stop: int
    ) -> list[Buffer]:
        """Bytes `start` to `stop` of a file, out of a record's pieces from file offset `offset` on.

        `limit` is where the block ends in the file. The result may point into `pieces`.
        """
        parts: list[Buffer] = []
        place = 0
        while offset < stop:
            try:
                stored, checksum = PIECE_HEADER.unpack_from(pieces, place)
            except struct.error:
                raise DamagedError from None
            place += PIECE_HEADER.size + stored
            length = min(PIECE_BYTES, limit - offset)
            if offset + length > start:
                piece: Buffer = pieces[place - stored : place]
                if xxh3_64_intdigest(piece, (stamp + offset) & _U64) != checksum:
                    raise DamagedError
                if stored != length:
                    piece = self._expanded(piece, length)
                parts.append(piece[max(start - offset, 0) : stop - offset])
            offset += length
        return parts

    def _squeezed(self, piece: Buffer) -> Buffer:
        packed = self._compressor.compress(piece) if self._compressor else piece
        return packed if len(packed) <= len(piece) * _WORTHWHILE_RATIO else piece

    def _expanded(self, piece: Buffer, length: int) -> bytes:
        try:
            if zstandard.frame_content_size(piece) == length:
                return self._decompressor.decompress(piece)
        except zstandard.ZstdError:
            pass
        raise DamagedError
