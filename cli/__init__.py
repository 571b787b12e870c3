"""Parse arguments, call, print. One module a command."""
