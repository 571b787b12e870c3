"""The one folder that `measure` puts on the PYTHONPATH of a command."""
