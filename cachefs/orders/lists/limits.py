"""What an index may not exceed. Each is far above real files; docs/indexes.md states them."""

LINE_CHARS = 8 << 20  # also one JSON record
NESTING_LEVELS = 100
DECOMPRESSED_BYTES = 64 << 30
# A bomb shows by its ratio long before its size. gzip tops out near 1,000 and lists near 100.
EXPANSION_RATIO = 500
EXPANSION_GRACE = 512 << 20  # the ratio applies only beyond so many bytes
PATH_BYTES = 4095  # the kernel's own
BRACE_NAMES = 1_000_000

SELF = "or cache the file itself with `ls FILE | cachefs warm -`"  # ends a refusal


class Unreadable(Exception):
    """The index cannot be used. The message continues a sentence that starts with its name."""
