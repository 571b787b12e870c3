"""A user's launch script: how it starts verl, what a row changes in it, and what is refused."""
