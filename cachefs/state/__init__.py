"""What the daemon's processes share in memory. The supervisor holds it, so it outlives them."""
