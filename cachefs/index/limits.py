"""What an index may not exceed. Each is far above real files; docs/indexes.md states them."""

LINE_CHARS = 16 << 20  # also one JSON record, and one quoted CSV record
NESTING_LEVELS = 100
DECOMPRESSED_BYTES = 64 << 30
# A bomb shows by its ratio long before its size. gzip tops out near 1,000 and lists near 100.
EXPANSION_RATIO = 500
EXPANSION_GRACE_BYTES = 64 << 20
PATH_BYTES = 4095  # the kernel's own


class Unreadable(Exception):
    """The index cannot be used. The message continues a sentence that starts with its name."""
