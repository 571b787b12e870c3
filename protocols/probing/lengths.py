"""Find the longest responses at which the script's own splits pass the worst case."""

from __future__ import annotations

from collections.abc import Sequence

from .choices import Choices, Split, size_column
from .memory import Case, Memory

STEP_TOKENS = 256
_LONGEST_CONTEXT = 2**17  # assumed where the model's is unknown


def goal_lengths(choices: Choices, listed: Sequence[int] | None) -> list[int]:
    """The response lengths that a search for the longest may answer, within the model's context."""
    job = choices.job
    room = (job["context_tokens"] or _LONGEST_CONTEXT) - job["max_prompt_tokens"]
    for stage, (dynamic, size) in choices.own.items():
        if dynamic and choices.is_held(size_column(stage, dynamic)):
            room = min(room, size * job["budget_gpus"].get(stage, 1) - job["max_prompt_tokens"])
    lengths = {*(listed or range(STEP_TOKENS, room + 1, STEP_TOKENS)), job["max_response_tokens"]}
    return sorted(length for length in lengths if length <= room)


def shorter_lengths(choices: Choices) -> list[int]:
    """The lengths below the script's cap at which to see whether its own settings would hold."""
    cap = choices.job["max_response_tokens"]
    step = max(1, min(STEP_TOKENS, cap // 16))
    return [
        length
        for length in range(step, cap, step)
        if all(choices.holds_a_sequence(*own, length) for own in choices.own.items())
    ]


def split_at(choices: Choices, stage: str, length: int, split: Split | None = None) -> Split:
    """A split, by default the script's own, whose token budget follows the length upward."""
    dynamic, size = split or choices.own[stage]
    return Split(dynamic, max(size, choices.least_budget(stage, length)) if dynamic else size)


def case_at(choices: Choices, stage: str, length: int, split: Split | None = None) -> Case:
    """A stage's worst case with the script's own settings at this length."""
    split = split_at(choices, stage, length, split)
    is_the_cap = length == choices.job["max_response_tokens"]
    return Case(stage, split, choices.own_offload, None if is_the_cap else length)


def longest_passed(memory: Memory, stage: str, lengths: Sequence[int]) -> int:
    """The longest of these lengths at which the stage was seen to fit, or 0."""
    probed = {each.response_tokens for each in memory.measured if each.stage == stage}
    for length in reversed(lengths):
        case = case_at(memory.choices, stage, length)
        if case.response_tokens in probed and memory.fits(case):
            return length
    return 0


def should_hold(memory: Memory, length: int) -> bool:
    """Whether every stage is expected to fit at this length."""
    cases = (case_at(memory.choices, stage, length) for stage in memory.choices.stages)
    return all(memory.peak(case) <= memory.limit_mib for case in cases)


def next_length(memory: Memory, stages: Sequence[str], lengths: Sequence[int]) -> Case | None:
    """The next worst case on the way to the longest length that all these stages pass."""
    for stage in stages:
        passed = longest_passed(memory, stage, lengths)
        seen = [memory.tokens(each) for each in memory.measured if each.stage == stage]
        most = 2 * max(seen, default=0)
        for failed, _ in memory.failures:
            if failed.stage == stage:  # the peaks misled once, so halve what is left
                below = max((each for each in seen if each < memory.tokens(failed)), default=0)
                most = min(most, (below + memory.tokens(failed)) // 2)
        longer = [case_at(memory.choices, stage, each) for each in lengths if each > passed]
        near = [case for case in longer if memory.tokens(case) <= most] or longer[:1]
        for case in reversed(near):
            if case not in memory.measured and memory.may_try(case):
                return case
        lengths = [length for length in lengths if length <= passed]
    return None
