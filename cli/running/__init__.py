"""Commands that start, watch and stop runs."""
