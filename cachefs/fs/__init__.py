"""What each filesystem call means, for either engine."""
