"""Recompute a campaign's labels and costs, and check its records."""
