"""A FUSE mount that caches training data on a local SSD and runs ahead of the reader.

`announce` is the only public call. Every command imports this file, so it loads nothing.
"""

__version__ = "0.1.0"
__all__ = ["announce"]

TYPE_CHECKING = False  # importing `typing` for it would cost each command milliseconds
if TYPE_CHECKING:
    from cachefs.orders.announce import announce


def __getattr__(name: str) -> object:
    if name == "announce":
        from cachefs.orders.announce import announce

        return announce
    raise AttributeError(f"module 'cachefs' has no attribute {name!r}")
