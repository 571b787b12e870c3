"""Expand words as bash does: variables, arithmetic, patterns and word splitting."""
