"""The trainers, each of which turns a configuration into a command."""
