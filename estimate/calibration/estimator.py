"""From the memory model and measurements to a prediction, its bound and its verdict."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from ...frameworks.verl.releases import uses_legacy_trainer
from ...protocols.configuration import MEMORY_SETTINGS
from ...protocols.notes import MeasuredNote
from ...protocols.vocabulary import Label, Stage
from ..memory.case import Case, Outlook, defers_reduction
from ..memory.engine import EngineVolumes
from ..memory.host import host_memory_mib, host_request_mib
from ..memory.lengths import expected_lengths, knows_prompts, knows_responses
from ..memory.moments import STAGE_OF, Moments, demand, startup_check_mib
from ..memory.overheads import Constants
from ..memory.volumes import volumes
from ..objections import objections
from .bounds import Allowances, calibrate_allowances, high_moments, low_moments
from .constants import Observation, calibrate_constants
from .corrections import Corrections, Shift
from .coverage import Coverage, Departure, device_of, other_releases

_NOTABLE_HOST_GIB = 64
Verdict = Literal["fits", "measure", "no"]

_WITH_BUDGET = ("start", "rollout", "wake")  # the moments at which the engine holds its budget
_settings = attrgetter(*(name for name in MEMORY_SETTINGS if name != "verl_trainer"))


@dataclass(frozen=True)
class Remedy:
    """The smallest change that was found to make a configuration fit."""

    settings: dict[str, Any]  # by column
    overrides: list[str]  # the same, for verl
    verdict: Verdict  # `measure` if it is expected to fit, and no change makes that sure
    peak_mib: int
    notes: list[str] = field(default_factory=list)  # where a split of the batch changes the loss


@dataclass(frozen=True)
class Prediction:
    """The expected peak memory of one configuration, its upper bound, and whether it fits."""

    configuration_id: str
    model_id: str
    predicted_state: str
    verdict: Verdict
    peak_mib: int  # the demand, which passes the capacity when a run is expected to fail
    upper_mib: int
    stages: dict[str, int]
    binding_stage: str  # the first to fail, else the highest
    kv_cache_mib: int
    kv_needed_mib: int
    device_capacity_mib: int
    margin_limit_mib: int
    host_memory_mib: int
    retrospective: bool  # these very settings were measured, and the estimator knew the result
    outside: list[str]  # what no measurement covers; each widens the bound
    notes: list[str]
    excess_mib: int = 0  # of the binding stage over the margin limit, or what the KV cache lacks
    host_request_mib: int = 0
    remedy: Remedy | None = None  # wherever the run is expected to fail or to pass the margin
    accelerator: str = ""  # the GPU that this answer is for
    lower_mib: int = 0  # the least that the run can need
    fits_up_to_response_tokens: int | None = None  # the largest mean at which the verdict is `fits`


class Estimator:
    """The memory model, calibrated on `training`.

    The errors that remain are corrected from the user's `own` measurements, or else from `sources`.
    """

    def __init__(
        self,
        training: Sequence[Observation],
        sources: Sequence[Observation] = (),
        own: Sequence[Observation] = (),
        calibration: tuple[Constants, Allowances] | None = None,  # if it is already known
    ) -> None:
        if calibration is None:
            calibration = calibrate_constants(tuple(training)), calibrate_allowances(training)
        self.constants, self.allowances = calibration
        self._corrections = Corrections(self.constants, sources, own)
        seen = list(dict.fromkeys([*training, *sources, *own]))
        # A run that ran out of memory has no peak, so it does not count as covering its settings.
        self._coverage = Coverage([each.case for each in seen if each.peak_mib])
        self._measured: dict[object, list[Observation]] = defaultdict(list)
        for each in seen:
            self._measured[_experiment(each.case)].append(each)

    def predict(self, case: Case) -> Prediction:
        lengths, sizes = expected_lengths(case.row), volumes(case)
        engine, shifts = sizes.engine, self._corrections.shifts(case)
        offsets = [shift.estimate_mib for shift in shifts]
        expected = _shifted(demand(case, sizes, self.constants), offsets)
        stages: dict[str, int] = {}
        for moment, mib in expected._asdict().items():
            if mib:
                stages[STAGE_OF[moment]] = max(stages.get(STAGE_OF[moment], 0), round(mib))
        check_mib = startup_check_mib(case, sizes)
        if check_mib > case.capacity_mib:
            stages[Stage.INITIALIZING] = max(stages[Stage.INITIALIZING], math.ceil(check_mib))
        peak = max(stages.values())

        seen = self._measured.get(_experiment(case), [])
        measured = [each for each in seen if expected_lengths(each.case.row) == lengths]
        departures = self._coverage.departures(case)
        widening = 0.03 * len(departures)
        allowance = self.allowances.amd_mib if case.is_amd else self.allowances.nvidia_mib
        # Unmeasured settings widen the bound, but less so for the engine's budget, which is known.
        errors = [
            widening * (mib - engine.budget / 2 if name in _WITH_BUDGET else mib)
            for name, mib in expected._asdict().items()
        ]
        high = _shifted(high_moments(case, self.constants), [shift.upper_mib for shift in shifts])
        reached = peak, *_shifted(high, errors), *(each.peak_mib or 0 for each in measured)
        upper = math.ceil(max(reached) + allowance)
        low = _shifted(low_moments(case, self.constants), offsets)
        lower = max(mib / (1 + widening) for mib in low) - allowance

        kv_spare_mib = engine.kv_cache - engine.kv_needed
        kv_error_mib = self.allowances.nvidia_mib + widening * engine.weights
        state = case.label_at(peak)
        failing = [stage for stage, mib in stages.items() if mib > case.capacity_mib]
        binding = failing[0] if failing else max(stages, key=stages.__getitem__)
        excess = max(0, stages[binding] - case.margin_limit_mib)
        if kv_spare_mib < 0:
            state, binding = Label.MEMORY_FAILURE, Stage.INITIALIZING
            excess = math.ceil(-kv_spare_mib)
        verdict: Verdict = "measure"
        if lower > case.margin_limit_mib or kv_spare_mib < -kv_error_mib:
            verdict = "no"
        elif upper <= case.margin_limit_mib and kv_spare_mib >= kv_error_mib:
            verdict = "fits"
        # A measurement is labelled by this case's margin limit, which may differ from its own.
        labels = {case.label_at(o.peak_mib) if o.peak_mib else o.state for o in measured}
        # Measurements of the same settings overrule the model, but never make it say `fits`.
        if labels == {Label.WITHIN_MARGIN}:
            state, verdict = Label.WITHIN_MARGIN, "measure" if verdict == "no" else verdict
        elif Label.WITHIN_MARGIN in labels:
            verdict = "measure"
        elif labels:
            state = Label.MEMORY_FAILURE if Label.MEMORY_FAILURE in labels else Label.ABOVE_MARGIN
            verdict = "no"
        return Prediction(
            configuration_id=case.row.configuration_id,
            model_id=case.model.model_id,
            predicted_state=state.value,
            verdict=verdict,
            peak_mib=peak,
            upper_mib=upper,
            stages=stages,
            binding_stage=str(binding),
            kv_cache_mib=max(0, round(engine.kv_cache)),
            kv_needed_mib=math.ceil(engine.kv_needed),
            device_capacity_mib=case.capacity_mib,
            margin_limit_mib=case.margin_limit_mib,
            host_memory_mib=round(host_memory_mib(case)),
            retrospective=bool(seen),
            outside=[each.what for each in departures],
            notes=[
                *_engine_notes(case, engine, check_mib, kv_error_mib),
                *_evidence_notes(departures, measured, shifts),
                *_settings_notes(case),
            ],
            excess_mib=excess,
            accelerator=case.gpu.name,
            lower_mib=max(0, math.floor(lower)),
            host_request_mib=round(host_request_mib(case)),
        )


def _experiment(case: Case) -> object:
    """Return a key that is equal for two cases that would be the same run."""
    software = uses_legacy_trainer(case.row), defers_reduction(case, Outlook.EXPECTED)
    settings = _settings(case.row), case.stack.memory_key, software, other_releases(case)
    return settings, case.model.parameter_count, device_of(case)


def _shifted(moments: Moments, offsets: Sequence[float]) -> Moments:
    """Add an offset to each moment. A moment that the run lacks stays at 0."""
    return Moments(
        *(mib + offset if mib else 0 for mib, offset in zip(moments, offsets, strict=True))
    )


def _engine_notes(
    case: Case, engine: EngineVolumes, check_mib: float, kv_error_mib: float
) -> Iterator[str]:
    if check_mib > case.capacity_mib:
        yield (
            f"vLLM should refuse to start: its budget of {engine.budget:,.0f} MiB is about "
            f"{check_mib - case.capacity_mib:,.0f} MiB more than is free."
        )
    lacking_mib = engine.kv_needed + kv_error_mib - engine.kv_cache
    if lacking_mib > 0:
        enough = case.row.vllm_gpu_memory_utilization * (1 + lacking_mib / engine.budget)
        fix = "Raise rollout_tp_size"
        if enough < 1:
            fix = f"Raise vllm_gpu_memory_utilization to {math.ceil(enough * 100) / 100} or more"
        yield (
            f"vLLM's budget leaves {max(0, engine.kv_cache):,.0f} MiB for the KV cache, and one "
            f"sequence needs {engine.kv_needed:,.0f} MiB. {fix}."
        )


def _evidence_notes(
    departures: Sequence[Departure], measured: Sequence[Observation], shifts: Sequence[Shift]
) -> Iterator[str]:
    if departures:
        outside = "; ".join(each.what for each in departures)
        yield f"Outside what was measured, so the bound is wider: {outside}."
    if measured:
        results = (o.state + (f" at {o.peak_mib:,.0f} MiB" if o.peak_mib else "") for o in measured)
        yield MeasuredNote(f"These settings were measured: {', '.join(dict.fromkeys(results))}.")
    if own := [shift.estimate_mib for shift in shifts if shift.from_own]:
        yield f"Your measurements moved its stages by up to {max(own, key=abs):+,.0f} MiB."


def _settings_notes(case: Case) -> Iterator[str]:
    yield from case.stack.notes
    if (request_gib := host_request_mib(case) / 1024) > _NOTABLE_HOST_GIB:
        yield (
            f"Each node needs about {round(host_memory_mib(case) / 1024, -1):.0f} GiB of host "
            f"memory. Ask for {math.ceil(request_gib / 10) * 10} GiB, to cover what is offloaded."
        )
    depends_on_release = defers_reduction(case, Outlook.LOW) != defers_reduction(case, Outlook.HIGH)
    if depends_on_release and (case.row.adaptation == "full" or case.row.algorithm == "ppo"):
        yield (
            "verl 0.9.0 keeps a whole gradient on each GPU, and 0.9.1 does not. The bounds allow "
            "for both; give --verl-version to narrow them, or if yours is older."
        )
    if not (knows_prompts(case.row) and knows_responses(case.row)):
        yield (
            f"For the workload {case.row.workload_id!r}, real token lengths are unknown, so the "
            "estimate takes half of a cap and the bound all of it. "
            "Give --prompt-tokens (or --data) and --response-tokens."
        )
    yield from (each.sentences for each in objections(case))
