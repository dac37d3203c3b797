"""`python -m outboard`."""

from outboard.cli import main

main()
