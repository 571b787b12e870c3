"""Parse arguments, call, print. A module is named after the commands that it holds."""
