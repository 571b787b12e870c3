"""Read a log, and say why its run failed."""
