"""A search as its records show it: its next choice, its answer, and the replay of its choices."""
