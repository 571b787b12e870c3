"""Protocols, configuration tables, claims and seals."""
