"""Choose the lengths of the made-up batches, and how they are split. Standard library only."""

from __future__ import annotations

import math
from typing import NamedTuple

Row = tuple[int, int]  # the tokens of a prompt, and of its response

# verl balances micro batches by the cost 24576 * tokens + tokens**2 of each sequence.
_ATTENTION_BREAK_EVEN_TOKENS = 24576
_UNEVEN_ROWS, _UNEVEN_PROMPT_TOKENS = 8, 2
_SHORTEST_RESPONSE, _LONGEST_RESPONSES = 2, (8, 64)


class Split(NamedTuple):
    """How a stage splits a batch. `size` is in sequences, or in tokens per GPU if it is dynamic."""

    dynamic: bool
    size: int


class Layout(NamedTuple):
    """What an engine's release and settings mean for its micro batches."""

    budget_gpus: int = 1  # the GPUs that share a micro batch, each with the token budget
    has_hard_budget: bool = True  # before 0.9.1, the budget only gives a count of micro batches
    removes_padding: bool = True
    micro_batches: int = 2  # how many it takes to reach the peak
    count_unit: int = 1  # an interleaved pipeline needs a multiple of this many micro batches


class Shape(NamedTuple):
    """One GPU's batch, and the split that it is to be run with."""

    rows: list[Row]
    split: Split


class StageFacts(NamedTuple):
    """What one worker saw of a stage in a real step."""

    role: str  # whose engine ran it: actor, ref or critic
    dynamic: bool
    micro_batch: int | None
    token_budget: int | None
    layout: Layout
    replica: int  # the worker's data-parallel rank
    replicas: int
    lengths: list[tuple[str, int, int]]  # for each row: a name for its prompt, and its `Row`
    has_images: bool
    context_tokens: int | None
    can_switch_split: bool
    can_switch_offload: bool


def worst_case(
    split: Split, layout: Layout, cap: Row, sequences: int, shortest_prompt: int
) -> Shape:
    """Repeat the costliest micro batch that verl can make of `sequences` rows within the cap.

    The result's split is always fixed, so that verl cannot spread the rows more evenly.
    """
    longest = sum(cap)
    if not split.dynamic:
        rows, most = [cap] * split.size, sequences // split.size
    else:
        budget = split.size * layout.budget_gpus
        tokens = fullest_micro_batch(budget, longest, sequences, layout.has_hard_budget)
        most = math.ceil(sequences * longest / budget)
        if layout.removes_padding:
            whole, rest = divmod(tokens, longest)
            rows = [cap] * whole
            if rest:  # a row needs a token of each kind, so one spare token becomes two
                prompt = max(1, rest - cap[1])
                rows.append((prompt, max(1, rest - prompt)))
        else:
            rows = [cap] * min(sequences, _padded_rows(tokens, longest, shortest_prompt + 1))
    count = _round_up(max(1, min(layout.micro_batches, most)), layout.count_unit)
    return Shape(rows * count, Split(dynamic=False, size=len(rows)))


def _padded_rows(tokens: int, longest: int, shortest: int) -> int:
    """Count the rows at the cap that cost as much as any padded micro batch of so many tokens.

    The costliest has one long row, to which all the short rows beside it are padded. That row takes
    about half of the tokens, if the cap allows.
    """
    long_row = min(longest, (tokens + shortest) / 2)
    return math.ceil(long_row * (shortest + tokens - long_row) / (shortest * longest))


def fullest_micro_batch(budget: int, longest: int, sequences: int, is_hard: bool) -> int:
    """Give the most tokens that one dynamic micro batch can get."""
    everything = sequences * longest
    if is_hard or everything <= budget:
        return min(budget, everything)
    # Short rows are cheaper than their tokens say, so more of them balance one long row.
    most = budget + longest**2 // _ATTENTION_BREAK_EVEN_TOKENS
    # With one row more than divides among the micro batches, one of them takes that row too.
    for each in range(1, sequences):
        count = (sequences - 1) // each
        length = min(longest, count * budget // (count * each + 1))
        most = max(most, (each + 1) * length)
    return min(most, everything)


def uneven(own: Split, other: Split, layout: Layout, safe_tokens: int) -> tuple[Shape, Shape]:
    """Make one small batch of rising lengths, on which two unequal splits really differ.

    Micro batches keep their sizes, and token budgets shrink with the lengths. `safe_tokens` are
    known to fit in one micro batch.
    """
    period = math.lcm(*(split.size for split in (own, other) if not split.dynamic))
    count = _round_up(_UNEVEN_ROWS, period)
    if period == 1 or own.dynamic or other.dynamic:
        period = count
    least, most = _LONGEST_RESPONSES
    longest = max(least, min(most, safe_tokens // count - _UNEVEN_PROMPT_TOKENS))
    # They rise within the larger micro batch, so each part of it has another longest row.
    growth = longest / _SHORTEST_RESPONSE
    rows = [
        (_UNEVEN_PROMPT_TOKENS, round(_SHORTEST_RESPONSE * growth ** (i % period / (period - 1))))
        for i in range(count)
    ]
    tokens = sum(map(sum, rows))

    def scaled(split: Split, rival: Split) -> Shape:
        if split.dynamic:
            rival_is_whole = rival.size > split.size if rival.dynamic else rival.size == count
            budget = max(sum(max(rows)), tokens // 4) if rival_is_whole else tokens
            split = Split(dynamic=True, size=math.ceil(budget / layout.budget_gpus))
        return Shape(rows * layout.count_unit, split)

    return scaled(own, other), scaled(other, own)


def _round_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit
