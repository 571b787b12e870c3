"""TEMPORARY."""

from .turns import search_state as search_state
