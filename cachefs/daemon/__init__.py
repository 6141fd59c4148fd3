"""Starting, supervising and stopping a mount's processes."""
