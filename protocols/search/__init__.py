"""The pure rule by which `design: search` picks each next slot."""
