"""The changes with which a crashed run can resume, and their spelling for that run's verl."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...frameworks.verl.keys import (
    COLUMN_KEYS,
    CRITIC,
    REF,
    ROLLOUT,
    SETTINGS,
    STACK_KEYS,
    STRATEGY,
    winning_key,
)
from ...frameworks.verl.overrides import spell
from ...frameworks.verl.releases import verl_release
from ...frameworks.verl.stack import Stack, token_caps
from ...frameworks.verl.stage_keys import (
    V1_TRAINER,
    is_unlisted,
    stage_keys,
)
from ...protocols.configuration import Configuration
from ...protocols.probing.stages import ACTOR_UPDATE, CRITIC_UPDATE
from ..memory.case import Case
from .changes import Change, runner_of, setting_ladders
from .crash import Crash, Place

_NAME_OF_KEY = {setting.key: name for name, setting in SETTINGS.items()}
_FEWEST_RUNNING_SEQUENCES = 16
_SMALLEST_PREFILL_TOKENS = 2048
_OTHER_CODE = {
    *("use_fused_kernels", "activation_offload", "layered_summon"),
    *("sequence_parallel_size", "rollout_tp_size"),
}
_SIZE_KEYS = ("micro_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu")


class Split(NamedTuple):
    """How one pass cuts a GPU's sequences into micro batches."""

    place: Place
    key: str  # the usual one
    size: int  # sequences, or tokens if it has a budget
    has_budget: bool
    sequences: float  # that the pass gives to each GPU, or to each group that shares its sequences
    gpus_per_sequence: int
    smaller: Mapping[int, Change]  # by the sizes that verl accepts, the largest first

    @property
    def is_critics(self) -> bool:
        return self.place in (Place.CRITIC_UPDATE, Place.CRITIC_VALUES)


def splits(crash: Crash, row: Configuration, stack: Stack) -> Iterator[Split]:
    """The passes of a step. `row` and `stack` are the crash's, maybe with changes."""
    longest = row.max_prompt_length + row.max_response_length
    release = crash.release

    def split(
        place: Place, size: int, has_budget: bool, field: str, keys: list[str], parallel: int
    ) -> Split:
        update = {Place.ACTOR_UPDATE: ACTOR_UPDATE, Place.CRITIC_UPDATE: CRITIC_UPDATE}.get(place)
        least = math.ceil(longest / parallel)
        smaller = {}
        unit = _size_unit(crash, keys[0])
        divisors = [each for each in _divisors_below(size) if each % unit == 0]
        for value in _budgets_below(size, least) if has_budget else divisors:
            columns: dict[str, Any] = {field: value} if field in COLUMN_KEYS else {}
            fields: dict[str, Any] = {} if columns else {field: value}
            if place in (Place.CRITIC_UPDATE, Place.CRITIC_VALUES):
                fields = {"critic": dict.fromkeys(field.split(), value)}
            elif field.endswith("token_cap") and not has_budget:  # beside a dynamic update
                fields = {field: value * longest}
            smaller[value] = Change(columns, fields, dict.fromkeys(keys, value), update or "")
        prompts = (stack.mini_batch_size if update else None) or row.train_batch_size
        sequences = prompts * row.rollout_n * parallel / row.gpu_count
        return Split(place, keys[0], size, has_budget, sequences, parallel, smaller)

    parallel = row.sequence_parallel_size
    update_cap, logprob_cap, ref_cap = token_caps(row, stack)
    column = "max_tokens_per_gpu" if update_cap else "actor_micro_batch"
    keys = COLUMN_KEYS[column]
    yield split(Place.ACTOR_UPDATE, getattr(row, column), bool(update_cap), column, keys, parallel)

    scoring = [
        (Place.ACTOR_LOGPROB, ROLLOUT, "rollout_logprob_micro_batch", "logprob", logprob_cap)
    ]
    if row.use_kl_loss or stack.kl_in_reward or release.always_has_reference:
        scoring.append((Place.REFERENCE_LOGPROB, REF, "ref_logprob_micro_batch", "ref", ref_cap))
    for place, worker, column, name, cap in scoring:
        keys, field = COLUMN_KEYS[column], f"{name}_token_cap"
        if not cap:
            yield split(place, getattr(row, column), False, column, keys, parallel)
        elif crash.values.flag(f"{worker}.log_prob_use_dynamic_bsz", row.use_dynamic_bsz):
            keys = [f"{worker}.log_prob_max_token_len_per_gpu"]
            yield split(place, cap, True, field, keys, parallel)
        else:
            yield split(place, max(1, cap // longest), False, field, keys, parallel)

    if not (critic := stack.critic):
        return
    runner = runner_of(row, release)
    passes = [
        (Place.CRITIC_UPDATE, critic.micro_batch, "micro_batch", "critic_micro_batch"),
        (
            Place.CRITIC_VALUES,
            critic.forward_micro_batch,
            "forward_micro_batch",
            "critic_forward_micro_batch",
        ),
    ]
    if cap := critic.token_cap:
        forward = critic.forward_token_cap or cap
        passes = [
            (Place.CRITIC_UPDATE, cap, "token_cap", "critic_max_tokens"),
            (Place.CRITIC_VALUES, forward, "forward_token_cap", "critic_forward_max_tokens"),
        ]
        if runner == V1_TRAINER:  # it has one budget for both passes
            passes = [
                (Place.CRITIC_UPDATE, cap, "token_cap forward_token_cap", "critic_max_tokens")
            ]
    for place, size, field, column in passes:
        keys = stage_keys(column, runner, release.critic_fsdp_section)
        yield split(place, size, bool(cap), field, keys, critic.sequence_parallel_size)


def _divisors_below(size: int) -> list[int]:
    """A divisor of a size that ran divides every batch that the size did."""
    small = [each for each in range(1, math.isqrt(size) + 1) if size % each == 0]
    return sorted({*small, *(size // each for each in small)} - {size}, reverse=True)


def _budgets_below(budget: int, least: int) -> list[int]:
    """Three quarters, a half, three eighths and so on, down to one sequence."""
    halvings = range(budget.bit_length())
    budgets = (budget * share // 4 >> times for times in halvings for share in (3, 2))
    return [*(each for each in budgets if each > least), least] if budget > least else []


def with_own_budgets(case: Case) -> Case:
    """Keep each pass's budget when the update's changes: a log cannot show that it would follow."""
    _, logprob_cap, ref_cap = token_caps(case.row, case.stack)
    fields: dict[str, Any] = {"logprob_token_cap": logprob_cap, "ref_token_cap": ref_cap}
    if critic := case.stack.critic:
        fields["critic"] = {"forward_token_cap": critic.forward_token_cap or critic.token_cap}
    return Change(stack=fields).applied_to(case)


def resuming_ladders(crash: Crash, case: Case, keeps_code: bool) -> Iterator[list[Change]]:
    """For each setting that this run's verl has, its changes from the smallest up.

    With `keeps_code`, it leaves out those that run kernels or collectives which the run has not.
    """
    ladders = [list(each.smaller.values()) for each in splits(crash, case.row, case.stack)]
    for ladder in setting_ladders(case):
        # The passes have their own ladders, and FSDP2 cannot load a checkpoint of FSDP1.
        if ladder and not any(key.endswith((*_SIZE_KEYS, STRATEGY)) for key in _keys(ladder[0])):
            ladders.append([_as_accepted(crash, change) for change in ladder])
    for ladder in (*ladders, *_further_ladders(crash, case)):
        is_open = ladder and not (keeps_code and _OTHER_CODE & ladder[0].columns.keys())
        if is_open and can_be_given(crash, ladder[0]):
            yield ladder


def _as_accepted(crash: Crash, change: Change) -> Change:
    """Older releases refuse to free the cache of an engine that has CUDA graphs."""
    releases = map(verl_release, crash.possible_versions)
    if "free_cache_engine" in change.columns and any(
        each.refuses_graphs_with_free_cache for each in releases
    ):
        return Change({"free_cache_engine": True, "enforce_eager": True})
    return change


def _further_ladders(crash: Crash, case: Case) -> Iterator[list[Change]]:
    row, stack = case.row, case.stack
    if not stack.gradient_checkpointing:
        key = STACK_KEYS["gradient_checkpointing"]
        yield [Change(stack={"gradient_checkpointing": True}, keys={key: True})]
    if stack.critic and not stack.critic.gradient_checkpointing:
        key = f"{CRITIC}.model.enable_gradient_checkpointing"
        yield [Change(stack={"critic": {"gradient_checkpointing": True}}, keys={key: True})]
    counts = _halves(row.max_num_seqs, _FEWEST_RUNNING_SEQUENCES)
    yield [Change({"max_num_seqs": count}) for count in counts]
    # Many releases refuse a prefill batch that is shorter than the context.
    least, key = max(row.max_model_len, _SMALLEST_PREFILL_TOKENS), "max_num_batched_tokens"
    budgets = _halves(stack.max_num_batched_tokens, least)
    yield [Change(stack={key: tokens}, keys={STACK_KEYS[key]: tokens}) for tokens in budgets]
    if stack.remove_padding and crash.row.gpu_count == row.gpu_count:
        yield list(_shared_sequences(crash, case))


def _halves(size: int, least: int) -> list[int]:
    return [size >> times for times in range(1, size.bit_length()) if size >> times >= least]


def _shared_sequences(crash: Crash, case: Case) -> Iterator[Change]:
    """Spread each of the actor's and the reference's sequences over more GPUs of a node."""
    row, reference_key = case.row, f"{REF}.ulysses_sequence_parallel_size"
    own = [each for each in splits(crash, row, case.stack) if not each.is_critics]
    kinds = {each.has_budget for each in own}
    if kinds != {row.use_dynamic_bsz} or _counts_all_gpus(
        crash, COLUMN_KEYS["actor_micro_batch"][0]
    ):
        return
    for size in (2, 4, 8):
        times, kv_heads = size // row.sequence_parallel_size, case.model.num_key_value_heads
        if (
            times < 2
            or size > row.gpu_count // case.stack.nodes
            or (kv_heads % size and size % kv_heads)
        ):
            continue
        columns: dict[str, Any] = {"sequence_parallel_size": size}
        keys: dict[str, Any] = {COLUMN_KEYS["sequence_parallel_size"][0]: size}
        if crash.has_key(reference_key):
            keys[reference_key] = size
        fields = {}
        if row.use_dynamic_bsz:  # verl multiplies a budget by the GPUs that share it
            update, *scoring = (math.ceil(each.size / times) for each in own)
            columns["max_tokens_per_gpu"] = keys[COLUMN_KEYS["max_tokens_per_gpu"][0]] = update
            for budget, worker, name in zip(
                scoring, (ROLLOUT, REF), ("logprob", "ref"), strict=False
            ):
                keys[f"{worker}.log_prob_max_token_len_per_gpu"] = budget
                fields[f"{name}_token_cap"] = budget
        yield Change(columns, fields, keys, ACTOR_UPDATE)


def can_be_given(crash: Crash, change: Change) -> bool:
    """Whether the run's verl surely accepts the change's keys."""
    return all(key.startswith("+") or crash.has_key(key) for key in _spelled(crash, change))


def overrides_of(crash: Crash, changes: Sequence[Change]) -> list[str]:
    """Each change by the key that wins in this run."""
    gpus = next((n for each in changes if (n := each.columns.get("gpu_count"))), None)
    if gpus:  # a micro batch that counts all GPUs must grow with them
        for split in splits(crash, crash.row, crash.stack):
            if not split.has_budget and _counts_all_gpus(crash, split.key):
                changes = [Change(keys={split.key: split.size}), *changes]
    values = {key: value for each in changes for key, value in _spelled(crash, each, gpus).items()}
    return [f"{key}={spell(value)}" for key, value in values.items()]


def _keys(change: Change) -> dict[str, Any]:
    return {key.lstrip("+"): value for key, value in change.by_key.items()}


def _spelled(crash: Crash, change: Change, gpus: int | None = None) -> dict[str, Any]:
    """The change by the keys that win in this run, such as the engine's own argument."""
    section = crash.release.critic_fsdp_section
    spelled = {}
    for key, value in _keys(change).items():
        if _counts_all_gpus(crash, key):
            critic = crash.stack.critic if key.startswith(CRITIC) else None
            replicas = (gpus or crash.row.gpu_count) // (critic or crash.row).sequence_parallel_size
            spelled[key.removesuffix("_per_gpu")] = (
                value // _size_unit(crash, key) * max(1, replicas)
            )
        elif is_unlisted(key, section) and key not in crash.values.given:
            spelled[f"++{key}"] = value
        else:
            spelled[winning_key(_NAME_OF_KEY.get(key, key), crash.values)] = value
    return spelled


def _size_unit(crash: Crash, key: str) -> int:
    """verl 0.1 counts prompts, each with all its responses, in the passes of the actor's model."""
    counts_prompts = crash.release.has_only_global_batches and not key.startswith(CRITIC)
    return crash.row.rollout_n if counts_prompts else 1


def _counts_all_gpus(crash: Crash, key: str) -> bool:
    """Whether the run sets this micro batch by its older key. verl refuses the two together."""
    return key.endswith("size_per_gpu") and not winning_key(key, crash.values).endswith("_per_gpu")
