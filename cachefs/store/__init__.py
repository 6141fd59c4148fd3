"""The cache folder: its label, metadata and content. docs/format.md describes the bytes."""
