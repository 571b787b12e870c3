"""Run single stages inside a running verl: the probes of a search, and its proof."""
