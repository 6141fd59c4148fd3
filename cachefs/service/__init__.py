"""What a long-running mount owes its surroundings: logs, metrics, and word to systemd."""
