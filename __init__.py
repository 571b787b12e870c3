"""Find out what fits in GPU memory, and prove it with few runs."""
