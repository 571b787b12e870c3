"""The trace: the file of samples that a run leaves."""
