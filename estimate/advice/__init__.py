"""What to change, and what to run: searches over predictions."""
