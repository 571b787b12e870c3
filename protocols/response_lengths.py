"""The response lengths among which a search for the longest one chooses."""

from collections.abc import Mapping
from typing import Any

RESPONSE_LENGTH = "max_response_length"
LENGTH_STEP_TOKENS = 256


def candidate_up_to(candidates: Mapping[str, Mapping[str, Any]], tokens: float) -> str | None:
    """Name the candidate with the longest responses of at most that many tokens, if there is one.

    `candidates` has the settings of each. Of equally long ones, the first is taken.
    """
    lengths = {name: settings[RESPONSE_LENGTH] for name, settings in candidates.items()}
    short_enough = [name for name, length in lengths.items() if length <= tokens]
    return max(short_enough, key=lengths.__getitem__, default=None)
