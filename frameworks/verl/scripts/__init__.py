"""A protocol's `script`: what it does, what a row changes in it, and what is refused."""
