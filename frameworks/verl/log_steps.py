"""The lengths of prompts and responses that verl prints for each step."""

from typing import NamedTuple


class Lengths(NamedTuple):
    """One step's prompts or responses. A figure that the log does not show is None."""

    mean_tokens: float | None = None
    max_tokens: float | None = None
    clip_ratio: float | None = None  # the share of them that reached the cap


class Step(NamedTuple):
    """A finished step."""

    number: int
    prompts: Lengths
    responses: Lengths
