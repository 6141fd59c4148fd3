"""Names, files and their versions, kept true to the origin."""
