"""The C twin of the hit path and the feeder, and whether it can run here. See docs/native.md."""
