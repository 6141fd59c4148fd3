"""The C files, and a digest that tells whether a build was made from them.

`setup.py` runs this file by itself, so it imports nothing of the package.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent


def sources() -> list[Path]:
    return sorted(FOLDER.glob("*.[ch]"))


def digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()
