"""All that rlvram knows of verl: its keys, releases, limits, metrics, log and launch scripts."""
