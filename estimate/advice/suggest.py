"""`suggest`: search the settings that trade memory for speed, and rank those that fit."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from ...frameworks.verl.batch_rules import least_token_budget, mini_batch_problems
from ...frameworks.verl.search_axes import UTILIZATION
from ...frameworks.verl.tunables import TUNABLE
from ...protocols.errors import InputError, refuse
from ...protocols.probing.stages import ACTOR_UPDATE
from ...protocols.vocabulary import Label
from ..calibration.estimator import Estimator, Prediction
from ..calibration.refusals import refusals
from ..memory.case import Case
from ..memory.lengths import expected_lengths

STEPS = 2  # the optimizer's state exists only from the second step's rollout on
_LOGPROBS = ("rollout_logprob_micro_batch", "ref_logprob_micro_batch")
_LARGEST_NODE_GPUS = 8
_LARGE_GPU_MIB = 81920

_Change = tuple[str, Case, Collection[str]]  # in words, as a case, and the columns that stay fixed


@dataclass(frozen=True)
class Option:
    """One combination of the searched settings, with its prediction."""

    case: Case
    prediction: Prediction

    @property
    def batch_size(self) -> int:
        """The micro batch, or with dynamic batches the token budget."""
        return int(getattr(self.case.row, _size_column(self.case)))

    @property
    def merit(self) -> tuple[bool, bool, int, float]:
        """A rule of thumb for speed: a cache that holds a full batch, no offload, larger sizes."""
        row, lengths = self.case.row, expected_lengths(self.case.row)
        tokens = row.max_num_seqs * (lengths.prompt_tokens + lengths.response_tokens)
        batch_kv_mib = self.prediction.kv_needed_mib * tokens / row.max_model_len
        return (
            self.prediction.kv_cache_mib >= batch_kv_mib,
            not row.parameter_offload,
            self.batch_size,
            row.vllm_gpu_memory_utilization,
        )

    def covers(self, other: "Option") -> bool:
        """Whether a run of this option that stays within the margin also proves the other."""
        ours, theirs = self.case.row, other.case.row
        return (
            ours.parameter_offload == theirs.parameter_offload
            and self.batch_size >= other.batch_size
            and ours.vllm_gpu_memory_utilization >= theirs.vllm_gpu_memory_utilization
        )


@dataclass(frozen=True)
class Suggestion:
    """What a search found, and which runs would confirm it."""

    fitting: list[Option]  # the highest utilization for each size and offload, best first
    doubtful: list[Option]  # these would rank first, and are expected but not sure to fit
    to_run: list[Option]  # the fewest that settle the doubtful ones, or confirm the best
    advice: list[str]
    accelerator: str  # the GPU that it is for
    notes: list[str]  # what was assumed of the launch, and what may keep it from fitting


def suggest(
    base: Case, estimator: Estimator, fixed: Collection[str] = (), keeps_loss: bool = False
) -> Suggestion:
    """Rank the settings around `base`. The columns in `fixed` keep the values that they have.

    With `keeps_loss`, a size that changes the loss is searched only if nothing else may fit.
    """
    size, notes = _size_column(base), []
    effect = base.split_effect(ACTOR_UPDATE) if keeps_loss and size not in fixed else None
    held = [*fixed, size] if effect else fixed
    options, fitting, doubtful = ranked_options(base, estimator, held)
    if effect and (fitting or doubtful):
        notes, fixed = [f"{size} is left alone. {effect.sentences()}"], held
    elif effect:
        options, fitting, doubtful = ranked_options(base, estimator, fixed)
        notes = [f"Nothing fits with the script's {size}. {effect.sentences()}"]
    if effect and not (effect.is_sure or base.row.verl_version):
        notes.append("--verl-version names your release.")
    fitting, doubtful = (
        [
            Option(each.case, estimator.with_longest_fit(each.case, each.prediction))
            for each in found
        ]
        for found in (fitting, doubtful)
    )
    to_run = [a for a in doubtful if not any(b is not a and b.covers(a) for b in doubtful)]
    advice = [] if fitting else list(_advice(base, options, estimator, fixed))
    assumed = [*base.stack.objections, *base.stack.notes]
    return Suggestion(
        fitting, doubtful, to_run or fitting[:1], [*notes, *advice], base.gpu.name, assumed
    )


def ranked_options(
    base: Case, estimator: Estimator, fixed: Collection[str]
) -> tuple[list[Option], list[Option], list[Option]]:
    """All options, and among them a suggestion's `fitting` and `doubtful` ones."""
    options = _search(base, estimator, fixed)
    largest: dict[object, Option] = {}
    for option in options:
        if option.prediction.verdict == "fits":
            largest.setdefault((option.case.row.parameter_offload, option.batch_size), option)
    fitting = list(largest.values())
    doubtful = [
        option
        for option in options
        if _is_promising(option) and (not fitting or option.merit > fitting[0].merit)
    ]
    return options, fitting, doubtful


def _size_column(case: Case) -> str:
    return "max_tokens_per_gpu" if case.row.use_dynamic_bsz else "actor_micro_batch"


def _axes(case: Case) -> dict[str, list[Any]]:
    """The values to predict for each searched column."""
    row, size = case.row, _size_column(case)
    columns = ("parameter_offload", size, UTILIZATION)
    axes = {name: TUNABLE[name].values_around(getattr(row, name)) for name in columns}
    if case.stack.offload_policy and row.strategy == "fsdp2":  # it ignores parameter_offload
        del axes["parameter_offload"]
    # The sizes start from one sequence, so that they do not depend on how good the given one is.
    axes[size] = TUNABLE[size].values_around(1)
    if row.use_dynamic_bsz:
        budgets = (sequences * least_token_budget(row) for sequences in axes[size])
        axes[size] = sorted({max(row.max_tokens_per_gpu, least_token_budget(row)), *budgets})
    return axes


def _is_promising(option: Option) -> bool:
    prediction = option.prediction
    return prediction.verdict == "measure" and prediction.predicted_state == Label.WITHIN_MARGIN


def _search(base: Case, estimator: Estimator, fixed: Collection[str]) -> list[Option]:
    """Predict every combination of the searched settings that verl accepts, the best first."""
    row = base.row
    if "train_batch_size" not in fixed:
        prompts_per_gpu = math.ceil(row.train_batch_size / row.gpu_count)
        base = base.with_columns(train_batch_size=prompts_per_gpu * row.gpu_count)
    if "total_training_steps" not in fixed:
        base = base.with_columns(total_training_steps=STEPS)
    batch = base.row.train_batch_size
    samples = batch * base.row.total_training_steps
    base = base.with_columns(train_max_samples=samples, val_max_samples=batch)
    axes = {column: values for column, values in _axes(base).items() if column not in fixed}
    cases = []
    for values in product(*axes.values()):
        columns = dict(zip(axes, values, strict=True))
        if not row.use_dynamic_bsz:  # the log-probability passes take no more than the update
            actor = columns.get("actor_micro_batch", row.actor_micro_batch)
            columns |= {n: math.gcd(actor, getattr(row, n)) for n in _LOGPROBS if n not in fixed}
        case = base.with_columns(**columns)
        size = f"{'tokens' if row.use_dynamic_bsz else 'mb'}{getattr(case.row, _size_column(case))}"
        placement = "offload" if case.row.parameter_offload else "resident"
        name = f"{placement}-{size}-util{case.row.vllm_gpu_memory_utilization:g}"
        cases.append(case.with_columns(configuration_id=name))
    problems = [mini_batch_problems(case.row, case.stack.mini_batch_size) for case in cases]
    if all(problems):
        refuse(problems[0])
    accepted = [case for case, found in zip(cases, problems, strict=True) if not found]
    options = [Option(case, estimator.predict(case)) for case in accepted]
    return sorted(options, key=lambda option: option.merit, reverse=True)


def _advice(
    base: Case, options: list[Option], estimator: Estimator, fixed: Collection[str]
) -> Iterator[str]:
    """Say how far the leanest option is from fitting, and which other changes would help."""
    closest = min(
        (option.prediction for option in options),
        key=lambda each: (max(0, each.kv_needed_mib - each.kv_cache_mib), each.peak_mib),
    )
    highest = max(closest.stages, key=closest.stages.__getitem__)
    yield (
        f"The leanest setting needs {closest.peak_mib:,} MiB in {highest} (up to "
        f"{closest.upper_mib:,}); the limit is {closest.margin_limit_mib:,}."
    )
    helped = False
    for changes in _changes(base, fixed):
        for words, case, still_fixed in changes:
            if best := _best_option(case, estimator, still_fixed):
                helped = True
                verb = "fits" if best.prediction.verdict == "fits" else "may fit"
                yield f"{words}: {best.case.row.configuration_id} {verb}."
                break
    if not helped:
        yield "No single change helps: use a smaller model, or more and larger GPUs."


def _best_option(case: Case, estimator: Estimator, fixed: Collection[str]) -> Option | None:
    """Find the best setting that is sure to fit, or else the best that is expected to."""
    try:
        refuse(refusals(case))
        options = _search(case, estimator, fixed)
    except InputError:
        return None  # the change does not divide the batch or the attention heads
    sure = [each for each in options if each.prediction.verdict == "fits"]
    return next(iter(sure or filter(_is_promising, options)), None)


def _changes(base: Case, fixed: Collection[str]) -> Iterator[list[_Change]]:
    """For each other way to save memory, list the changes to try, the smallest first."""
    row = base.row
    if pinned := [name for name in _axes(base) if name in fixed]:
        yield [(f"Leave {' and '.join(pinned)} open", base, set(fixed) - set(pinned))]
    more_gpus = [count for count in (2, 4, _LARGEST_NODE_GPUS) if count > row.gpu_count]
    yield [(f"Use {count} GPUs", base.with_columns(gpu_count=count), fixed) for count in more_gpus]
    split: list[_Change] = []
    tp_sizes = TUNABLE["rollout_tp_size"].leaner_values(row.rollout_tp_size)
    for count, size in product((row.gpu_count, *more_gpus), tp_sizes):
        case = base.with_columns(gpu_count=count, rollout_tp_size=size)
        split.append((f"Use rollout_tp_size {size} on {count} GPUs", case, fixed))
    yield split
    if not row.free_cache_engine:
        yield [("Turn free_cache_engine on", base.with_columns(free_cache_engine=True), fixed)]
    shorter = [row.max_response_length // share for share in (2, 4)]
    yield [
        (f"Lower max_response_length to {cap}", _with_response_cap(base, cap), fixed)
        for cap in shorter
        if cap
    ]
    if base.capacity_mib < 0.95 * _LARGE_GPU_MIB:  # an H100 of 80 GB has a little less
        large = base.with_columns(
            accelerator=None, device_capacity_mib=_LARGE_GPU_MIB, margin_limit_mib=None
        )
        yield [("Use 80 GB GPUs", large, fixed)]


def _with_response_cap(case: Case, cap: int) -> Case:
    mean = case.row.mean_response_tokens
    return case.with_columns(
        max_response_length=cap,
        max_model_len=case.row.max_prompt_length + cap,
        mean_response_tokens=mean and min(mean, cap),
    )
