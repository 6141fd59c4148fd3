"""`python -m cachefs`."""

from cachefs.cli.main import main

main()
