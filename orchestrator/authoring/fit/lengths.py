"""The candidates of a search for the longest responses, with the settings that must follow."""

from collections.abc import Callable, Collection, Sequence

from ....frameworks.verl.releases import verl_release
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.search_axes import TOKEN_BUDGETS, Axis
from ....protocols.response_lengths import LENGTH_STEP_TOKENS, RESPONSE_LENGTH

_TIMES_OWN_LENGTH = 8  # how far to search if the model's context is unknown


def lengths_to_try(
    own: Batches, held: Collection[str], context_tokens: int | None, most: int, notes: list[str]
) -> list[int]:
    """List at most `most` lengths: the script's own, and each step up to the model's context."""
    cap, prompt = own.columns[RESPONSE_LENGTH], own.columns["max_prompt_length"]
    if context_tokens:
        longest = context_tokens - prompt
        if cap > longest:
            notes.append(
                f"The script's prompts of {prompt:,} tokens and responses of {cap:,} together "
                f"exceed the model's context of {context_tokens:,}."
            )
    else:
        longest = max(_TIMES_OWN_LENGTH * cap, (own.columns["max_model_len"] or 0) - prompt)
        notes.append(
            "The model's context is not known here, so responses of up to "
            f"{longest:,} tokens are tried. Download the model first to search all of it."
        )
    steps = range(LENGTH_STEP_TOKENS, longest + 1, LENGTH_STEP_TOKENS)
    # A context with no room for one step may still have more than the script uses.
    lengths = [each for each in steps or [longest] if each > 0 and each != cap]
    if len(lengths) >= most:
        lengths = lengths[: most - 1]
        reached = max([cap, *lengths])
        notes.append(f"A search has room only for responses of up to {reached:,} tokens.")
    for column, needed in _needs(own, None).items():
        if (
            column in held
            and (fitting := [n for n in lengths if needed(n) <= own.columns[column]]) != lengths
        ):
            lengths = fitting
            notes.append(
                f"{column} is held by --set, so longer responses than it holds are not tried."
            )
    return sorted([cap, *lengths])


def length_axis(
    own: Batches, lengths: Sequence[int], given: Collection[str], verl_version: str | None
) -> Axis:
    """Give each length the settings that verl would otherwise refuse it for.

    A setting grows only as far as it must. One that the user gave does not follow.
    """
    axis = [{RESPONSE_LENGTH: length} for length in lengths]
    for column, needed in _needs(own, verl_version).items():
        if column not in given and needed(max(lengths)) > own.columns[column]:
            for entry in axis:
                length = entry[RESPONSE_LENGTH]
                is_own = length <= own.columns[RESPONSE_LENGTH]  # the script runs with these
                entry[column] = max(own.columns[column], 0 if is_own else needed(length))
    return axis


def _needs(own: Batches, verl_version: str | None) -> dict[str, Callable[[int], int]]:
    """For each setting that must hold a whole sequence, the least value for a response length."""
    settings, prompt = own.settings, own.columns["max_prompt_length"]

    def budget(column: str) -> Callable[[int], int]:
        return lambda length: own.least_token_budget(column, length) or 0

    def sequence(length: int) -> int:
        return int(prompt + length)

    needs = {
        column: budget(column)
        for column in TOKEN_BUDGETS
        if own.is_used(column) and not _grows_with_its_leader(own, column)
    }
    needs["max_model_len"] = sequence  # where it is not set, verl chooses one that is long enough
    # Older releases want room for a sequence in each of vLLM's batches even with chunked prefill.
    is_recent = verl_release(verl_version).has_engine_workers if verl_version else None
    is_recent = settings.has_engine_workers if is_recent is None else is_recent
    if settings.rollout == "vllm" and not (is_recent and settings.has_chunked_prefill):
        needs["max_num_batched_tokens"] = sequence
    return {c: need for c, need in needs.items() if settings.keys(c) and own.columns[c]}


def _grows_with_its_leader(own: Batches, column: str) -> bool:
    leader = own.leaders.get(column)
    if not (leader and own.is_used(leader)):
        return False
    return own.least_token_budget(column) == own.least_token_budget(leader)
