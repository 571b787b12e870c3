"""`python -m rlvram`."""

from .cli.main import main

main()
