"""`fit`: from a user's script to a frozen search, and from its answer to overrides."""
