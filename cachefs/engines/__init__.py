"""Two thin translations of the kernel's requests into calls on the core."""
