"""What rlvram knows of verl: its keys, defaults, limits, metrics and launch scripts."""
