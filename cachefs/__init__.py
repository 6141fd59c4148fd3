"""A FUSE mount that caches training data on a local SSD and runs ahead of the reader."""

__version__ = "0.1.0"
