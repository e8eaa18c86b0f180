"""`python -m lsscov`."""

from .cli.main import main

main()
