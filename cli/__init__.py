"""The command line. Each command has a module that parses arguments, calls and prints."""
