"""Plans, following a reader through them, and what to evict. No I/O happens here."""
