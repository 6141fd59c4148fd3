"""Development tools, run from the checkout as `python -m tools.NAME`. Not part of the package."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
