"""The slow folder: reaching it safely, and at the pace that suits it."""
