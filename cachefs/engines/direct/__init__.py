"""The default engine: the kernel's protocol, spoken from several processes."""
