"""`suggest`: search the settings that trade memory for speed, and rank those that fit."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from ...frameworks.verl.batch_rules import least_token_budget, mini_batch_problems
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.vocabulary import Label
from ..calibration.estimator import Estimator, Prediction
from ..calibration.refusals import refusals
from ..memory.case import Case
from ..memory.lengths import expected_lengths

_MICRO_BATCHES: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
_UTILIZATIONS = tuple(percent / 100 for percent in range(20, 95, 5))
STEPS = 2  # the second step is the first whose rollout meets the optimizer's state
_LARGEST_NODE_GPUS = 8
_LARGE_GPU_MIB = 81920

_Change = tuple[str, Case, Collection[str]]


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
        """If this one stays within the margin, so does the other."""
        ours, theirs = self.case.row, other.case.row
        return (
            ours.parameter_offload == theirs.parameter_offload
            and self.batch_size >= other.batch_size
            and ours.vllm_gpu_memory_utilization >= theirs.vllm_gpu_memory_utilization
        )


@dataclass(frozen=True)
class Suggestion:
    """What a search found, and which runs would confirm it."""

    fitting: list[Option]  # best first; for each micro batch and offload, the largest budget
    doubtful: list[Option]  # expected to fit and to beat every fitting one, but not sure to
    to_run: list[Option]  # the fewest that settle the doubtful ones, or confirm the best
    advice: list[str]


def suggest(base: Case, estimator: Estimator, fixed: Collection[str] = ()) -> Suggestion:
    """`fixed` names the columns of `base` that the user chose, which are not searched."""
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
    to_run = [a for a in doubtful if not any(b is not a and b.covers(a) for b in doubtful)]
    advice = [] if fitting else list(_advice(base, options, estimator, fixed))
    return Suggestion(fitting, doubtful, to_run or fitting[:1], advice)


def _size_column(case: Case) -> str:
    return "max_tokens_per_gpu" if case.row.use_dynamic_bsz else "actor_micro_batch"


def _axes(case: Case) -> dict[str, tuple[Any, ...]]:
    """Offload, size and utilization. A token budget must hold the longest sequence."""
    row = case.row
    sizes = _MICRO_BATCHES
    if row.use_dynamic_bsz:
        least = least_token_budget(row)
        sizes = tuple(sorted({row.max_tokens_per_gpu, *(least * size for size in sizes)}))
    return {
        "parameter_offload": (False, True),
        _size_column(case): sizes,
        "vllm_gpu_memory_utilization": _UTILIZATIONS,
    }


def _batch_problems(case: Case) -> list[Problem]:
    return mini_batch_problems(case.row, case.stack.mini_batch_size)


def _is_promising(option: Option) -> bool:
    prediction = option.prediction
    return prediction.verdict == "measure" and prediction.predicted_state == Label.WITHIN_MARGIN


def _search(base: Case, estimator: Estimator, fixed: Collection[str]) -> list[Option]:
    """Every combination that verl accepts, best first."""
    row = base.row
    if "train_batch_size" not in fixed:
        prompts_per_gpu = math.ceil(row.train_batch_size / row.gpu_count)
        base = base.with_columns(train_batch_size=prompts_per_gpu * row.gpu_count)
    if "total_training_steps" not in fixed:
        base = base.with_columns(total_training_steps=STEPS)
    batch = base.row.train_batch_size
    samples = batch * base.row.total_training_steps
    base = base.with_columns(train_max_samples=samples, val_max_samples=batch)
    axes = {c: (getattr(row, c),) if c in fixed else values for c, values in _axes(base).items()}
    cases = []
    for offload, size, utilization in product(*axes.values()):
        columns = dict(zip(axes, (offload, size, utilization), strict=True))
        for name in ("rollout_logprob_micro_batch", "ref_logprob_micro_batch"):
            if name not in fixed and not row.use_dynamic_bsz:
                columns[name] = math.gcd(size, getattr(row, name))
        unit = "tokens" if row.use_dynamic_bsz else "mb"
        name = f"{'offload' if offload else 'resident'}-{unit}{size}-util{utilization:g}"
        cases.append(base.with_columns(configuration_id=name, **columns))
    accepted = [case for case in cases if not _batch_problems(case)]
    if not accepted:
        refuse(_batch_problems(cases[0]))
    options = [Option(case, estimator.predict(case)) for case in accepted]
    return sorted(options, key=lambda option: option.merit, reverse=True)


def _advice(
    base: Case, options: list[Option], estimator: Estimator, fixed: Collection[str]
) -> Iterator[str]:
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
    """The best setting that fits, else the best that may."""
    try:
        refuse(refusals(case))
        options = _search(case, estimator, fixed)
    except InputError:
        return None  # the change does not divide the batch or the attention heads
    sure = [each for each in options if each.prediction.verdict == "fits"]
    return next(iter(sure or filter(_is_promising, options)), None)


def _changes(base: Case, fixed: Collection[str]) -> Iterator[list[_Change]]:
    """Lists of ever larger changes: each in words, as a case, and with its fixed columns."""
    row = base.row
    if pinned := [name for name in _axes(base) if name in fixed]:
        yield [(f"Leave {' and '.join(pinned)} open", base, set(fixed) - set(pinned))]
    more_gpus = [count for count in (2, 4, _LARGEST_NODE_GPUS) if count > row.gpu_count]
    yield [(f"Use {count} GPUs", base.with_columns(gpu_count=count), fixed) for count in more_gpus]
    split: list[_Change] = []
    for count, size in product((row.gpu_count, *more_gpus), (2, 4, 8)):
        if size > row.rollout_tp_size:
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
    if base.capacity_mib < _LARGE_GPU_MIB:
        large = base.with_columns(device_capacity_mib=_LARGE_GPU_MIB, margin_limit_mib=None)
        yield [("Use 80 GB GPUs", large, fixed)]


def _with_response_cap(case: Case, cap: int) -> Case:
    mean = case.row.mean_response_tokens
    return case.with_columns(
        max_response_length=cap,
        max_model_len=case.row.max_prompt_length + cap,
        mean_response_tokens=mean and min(mean, cap),
    )
