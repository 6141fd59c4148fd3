"""Answers that need no lock and no origin, so that any process can give them."""
