"""Makes text from outside, such as a file name, safe to show on a terminal or in a log."""

from __future__ import annotations


def printable(text: str) -> str:
    r"""`text` on one line, with control characters and undecodable bytes spelled out (`\x1b`)."""
    return text if text.isprintable() else "".join(map(_spell, text))


def _spell(character: str) -> str:
    if character.isprintable():
        return character
    if "\udc80" <= character <= "\udcff":  # how os.fsdecode keeps a byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
