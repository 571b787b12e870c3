"""Changes that follow from a log's lengths and its error's sizes, with no memory model."""

import math
from typing import NamedTuple

from ...frameworks.verl.search_axes import UTILIZATION
from ...frameworks.verl.tunables import TUNABLE
from .changes import Change
from .crash import UNSTATED_LACK, WITH_BUDGET, Crash, Place
from .crash_changes import Split, can_be_given, splits

_MARGIN = 0.05  # of the GPU
_MOST_OF_WHAT_HELD = 0.9  # for the pass that failed, whose last steps had no room to spare
_UNEVEN_OVERSHOOT = 1.2  # of a token budget that is no limit
_LEAST_UTILIZATION = 0.2


class Finding(NamedTuple):
    """The changes that the evidence supports, if any, and why."""

    changes: list[Change]
    notes: list[str]
    covers_the_run: bool = False  # otherwise they only get past the place that failed


def from_evidence(crash: Crash) -> Finding:
    if crash.place in WITH_BUDGET:
        return _smaller_engine(crash)
    if crash.place == Place.CACHE:
        return _larger_cache(crash)
    passes = list(splits(crash, crash.row, crash.stack))
    failed = next((each for each in passes if each.place == crash.place), None)
    if failed is None and crash.place == Place.CRITIC_VALUES:  # it shares the update's budget
        failed = next((each for each in passes if each.place == Place.CRITIC_UPDATE), None)
    if failed is None:
        return Finding([], [])
    if not crash.lengths:
        return Finding([], ["No finished step shows its lengths (response_length/mean)."])
    return _smaller_passes(crash, failed, passes)


def _smaller_passes(crash: Crash, failed: Split, passes: list[Split]) -> Finding:
    """Give each pass no more tokens at the caps than it has held."""
    row, figures = crash.row, crash.figures
    longest = row.max_prompt_length + row.max_response_length
    lost_mib = (figures.lacking_mib or 0) + (figures.unallocated_mib or 0)
    share = min(_MOST_OF_WHAT_HELD, 1 - lost_mib / (figures.total_mib or math.inf))
    has_met_the_cap = any(
        (each.longest_response or 0) >= row.max_response_length for each in crash.lengths
    )
    changes, notes, covers_the_run = list[Change](), list[str](), crash.has_run_steadily
    for each in (failed, *(other for other in passes if other is not failed)):
        held = _held_tokens(crash, each)
        room = share * held if each is failed else held
        sizes = [*([] if each is failed else [each.size]), *each.smaller]
        size = next((size for size in sizes if _tokens_at_caps(crash, each, size) <= room), None)
        if size is None and sizes and has_met_the_cap:  # that response was in some micro batch
            size = sizes[-1]
        if each is failed and not sizes:
            return Finding([], [f"One sequence at a time was too much for {each.place.value}."])
        if size is None:
            gap = (
                f"The steps that passed show only that {each.place.value} can take {held:,.0f} "
                f"tokens at once, and one sequence at the caps has {longest:,}."
            )
            if each is failed:
                return Finding([], [gap])
            size, notes, covers_the_run = sizes[-1], [*notes, gap], False
        if size != each.size and can_be_given(crash, each.smaller[size]):
            changes.append(each.smaller[size])
        elif each is failed:
            return Finding([], [f"This verl has no key that splits {each.place.value} further."])
        elif size != each.size:
            covers_the_run = False
        if each is failed:
            notes.append(
                f"In the steps that passed, {each.place.value} took {held:,.0f} tokens at once. "
                f"With these overrides it takes {_tokens_at_caps(crash, each, size):,.0f} at the "
                "caps."
            )
    return Finding(changes, notes, covers_the_run)


def _held_tokens(crash: Crash, split: Split) -> float:
    """The fullest micro batch of a step has at least the mean tokens of that step's batches."""
    mean = max(each.mean_sequence for each in crash.lengths)
    if split.has_budget:
        tokens = split.sequences * mean
        return tokens / math.ceil(tokens / (split.size * split.gpus_per_sequence))
    role = crash.stack.critic if split.is_critics else None
    if crash.release.pads_to_caps and not (role or crash.stack).remove_padding:
        mean = crash.row.max_prompt_length + crash.row.max_response_length
    return min(split.size, split.sequences) * mean


def _tokens_at_caps(crash: Crash, split: Split, size: int) -> float:
    row = crash.row
    longest = row.max_prompt_length + row.max_response_length
    if not split.has_budget:
        return min(size, split.sequences) * longest
    tokens: float = size * split.gpus_per_sequence
    if not crash.release.token_budget_is_a_limit:
        # The budget sets only how many micro batches there are.
        tokens = max(_UNEVEN_OVERSHOOT * tokens, math.ceil(tokens / longest) * longest)
    return min(tokens, split.sequences * longest)


def _smaller_engine(crash: Crash) -> Finding:
    """Take what was lacking, and a margin, from the engine's share."""
    row, figures, changes = crash.row, crash.figures, []
    if not crash.has_run_steadily:  # the optimizer's state may be yet to come, or have just come
        critic = crash.stack.critic
        if critic and not critic.optimizer_offload:
            return Finding([], ["The size of the critic's optimizer state is not known."])
        offloads = [] if row.lora_rank else ["optimizer_offload"]
        if crash.place == Place.WAKE:
            offloads.append("parameter_offload")
        changes = [Change({name: True}) for name in offloads if not getattr(row, name)]
        changes = [each for each in changes if can_be_given(crash, each)]
    lacking = UNSTATED_LACK
    if figures.total_mib and figures.lacking_mib is not None:
        lacking = figures.lacking_mib / figures.total_mib
    elif not (crash.has_run_steadily or (changes and crash.place == Place.WAKE)):
        return Finding(
            [], ["The error gives no sizes, and too few steps passed to show what held."]
        )
    share = math.floor(round(100 * (row.vllm_gpu_memory_utilization - lacking - _MARGIN), 6)) / 100
    if share < _LEAST_UTILIZATION:
        return Finding([], ["The engine's share is too small to give up what was lacking."])
    note = "The smaller share must still hold the engine's weights and one sequence."
    return Finding([Change({UTILIZATION: share}), *changes], [note])


def _larger_cache(crash: Crash) -> Finding:
    row, figures = crash.row, crash.figures
    if not (figures.total_mib and figures.lacking_mib is not None):
        return Finding([], ["The log does not show both what the cache lacked and the GPU's size."])
    needed = row.vllm_gpu_memory_utilization + figures.lacking_mib / figures.total_mib + _MARGIN
    if (share := math.ceil(100 * needed) / 100) > TUNABLE[UTILIZATION].most - _MARGIN:
        return Finding([], ["The engine's share is too large to grow by what the cache lacked."])
    return Finding([Change({UTILIZATION: share})], [])
