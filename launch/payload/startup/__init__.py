"""The folder that goes first on the PYTHONPATH of a trial, or of a command under `measure`."""
