"""From the memory model and measurements to a prediction, its bound and its verdict."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..protocols.batch_rules import verl_problems
from .bounds import calibrate_allowance, high_moments, low_moments
from .corrections import Corrections
from .coverage import Coverage, Departure, device_of
from .fitting import Observation, fit_constants
from .lengths import expected_lengths, knows_prompts, knows_responses
from .measured import State, settings_key, state_of_peak
from .memory import STAGE_OF, Moments, demand, startup_check_mib
from .volumes import (
    PAGE_CACHE_FACTOR,
    Case,
    EngineVolumes,
    actor_volumes,
    engine_volumes,
    host_memory_mib,
)

Verdict = Literal["fits", "measure", "no"]

STAGES = ("initializing", "weight_sync", "rollout", "reference_logprob", "actor_update")
_NOTABLE_HOST_GIB = 32


@dataclass(frozen=True)
class Prediction:
    configuration_id: str
    model_id: str
    predicted_state: State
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
    retrospective: bool  # these settings are among the measurements that it learnt from
    outside: list[str]  # what no measurement covers; each widens the bound
    notes: list[str]


class Estimator:
    """Constants come from `training`; `sources`, and before them the user's `own`, correct it."""

    def __init__(
        self,
        training: Sequence[Observation],
        sources: Sequence[Observation] = (),
        own: Sequence[Observation] = (),
    ) -> None:
        self.constants = fit_constants(training)
        self.allowance_mib = calibrate_allowance(training)
        self._corrections = Corrections(self.constants, sources, own)
        seen = list(dict.fromkeys([*training, *sources, *own]))
        self._coverage = Coverage([each.case for each in seen])
        self._measured: dict[object, list[Observation]] = defaultdict(list)
        for each in seen:
            self._measured[_experiment(each.case)].append(each)

    def predict(self, case: Case) -> Prediction:
        lengths = expected_lengths(case.row)
        engine, actor = engine_volumes(case, lengths), actor_volumes(case, lengths)
        shifts = self._corrections.shifts(case)
        offsets = [shift.estimate_mib for shift in shifts]
        stages = _by_stage(_shifted(demand(case, engine, actor, self.constants), offsets))
        check_mib = startup_check_mib(case, engine, actor)
        if check_mib > case.capacity_mib:
            stages["initializing"] = max(stages["initializing"], math.ceil(check_mib))
        peak = max(stages.values())

        departures = self._coverage.departures(case)
        widening = sum(each.widening for each in departures)
        allowance = self.allowance_mib + widening * peak
        high = _shifted(high_moments(case, self.constants), [shift.upper_mib for shift in shifts])
        seen = self._measured.get(_experiment(case), [])
        measured = [each for each in seen if expected_lengths(each.case.row) == lengths]
        upper = math.ceil(max(peak, *high, *(each.peak_mib or 0 for each in measured)) + allowance)
        lower = max(_shifted(low_moments(case, self.constants), offsets)) - allowance

        kv_spare = engine.kv_cache - engine.kv_needed
        kv_doubt = self.allowance_mib + widening * engine.weights
        state = state_of_peak(peak, case.margin_limit_mib, case.capacity_mib)
        verdict: Verdict = "measure"
        if lower > case.margin_limit_mib or kv_spare < -kv_doubt:
            verdict = "no"
        elif upper <= case.margin_limit_mib and kv_spare >= kv_doubt:
            verdict = "fits"
        failing = [stage for stage in STAGES if stages[stage] > case.capacity_mib]
        if kv_spare < 0:
            state, failing = "memory_failure", ["initializing"]

        labels = [_label(each, case) for each in measured]
        if labels and "within_margin" not in labels:
            state, verdict = max(labels, key=lambda label: label == "memory_failure"), "no"
        elif len(set(labels)) > 1 or (labels and verdict == "no"):
            verdict = "measure"
        return Prediction(
            configuration_id=case.row.configuration_id,
            model_id=case.model.model_id,
            predicted_state=state,
            verdict=verdict,
            peak_mib=peak,
            upper_mib=upper,
            stages=stages,
            binding_stage=failing[0] if failing else max(STAGES, key=stages.__getitem__),
            kv_cache_mib=max(0, round(engine.kv_cache)),
            kv_needed_mib=math.ceil(engine.kv_needed),
            device_capacity_mib=case.capacity_mib,
            margin_limit_mib=case.margin_limit_mib,
            host_memory_mib=round(host_memory_mib(case)),
            retrospective=bool(seen),
            outside=[each.what for each in departures],
            notes=[
                *_engine_notes(case, engine, check_mib, kv_doubt),
                *_notes(case, measured, departures),
            ],
        )


def _experiment(case: Case) -> object:
    return settings_key(case.row), case.model.parameter_count, device_of(case), case.stack


def _label(observation: Observation, case: Case) -> State:
    """Under the margin limit of the case, which need not be the one it was measured under."""
    if observation.peak_mib is None:
        return observation.state
    return state_of_peak(observation.peak_mib, case.margin_limit_mib, case.capacity_mib)


def _shifted(moments: Moments, offsets: Sequence[float]) -> Moments:
    return Moments(*(mib + offset for mib, offset in zip(moments, offsets, strict=True)))


def _by_stage(moments: Moments) -> dict[str, int]:
    stages = dict.fromkeys(STAGES, 0)
    for moment, mib in moments._asdict().items():
        stages[STAGE_OF[moment]] = max(stages[STAGE_OF[moment]], round(mib))
    return stages


def _engine_notes(
    case: Case, engine: EngineVolumes, check_mib: float, kv_doubt_mib: float
) -> Iterator[str]:
    if check_mib > case.capacity_mib:
        yield (
            f"vLLM will refuse to start: its budget of {engine.budget:,.0f} MiB is about "
            f"{check_mib - case.capacity_mib:,.0f} MiB more than is free."
        )
    lacking_mib = engine.kv_needed + kv_doubt_mib - engine.kv_cache
    if lacking_mib > 0:
        enough = case.row.vllm_gpu_memory_utilization * (1 + lacking_mib / engine.budget)
        fix = f"Raise vllm_gpu_memory_utilization to {math.ceil(enough * 100) / 100:.2f} or more"
        yield (
            f"vLLM's budget leaves {max(0, engine.kv_cache):,.0f} MiB for the KV cache, and one "
            f"sequence needs {engine.kv_needed:,.0f} MiB. "
            f"{fix if enough < 1 else 'Raise rollout_tp_size'}."
        )


def _notes(
    case: Case, measured: Sequence[Observation], departures: Sequence[Departure]
) -> Iterator[str]:
    if departures:
        outside = "; ".join(each.what for each in departures)
        yield f"Outside what was measured, so the bound is wider: {outside}."
    if (host_gib := host_memory_mib(case) / 1024) > _NOTABLE_HOST_GIB:
        yield (
            f"The run needs about {round(host_gib, -1):.0f} GiB of host memory; ask for "
            f"{PAGE_CACHE_FACTOR} times that, as the page cache counts against a job's limit."
        )
    if measured:
        results = (o.state + (f" at {o.peak_mib:,.0f} MiB" if o.peak_mib else "") for o in measured)
        yield f"These settings were measured: {', '.join(dict.fromkeys(results))}."
    if not (knows_prompts(case.row) and knows_responses(case.row)):
        yield (
            "Real token lengths are unknown, so the estimate takes half of a cap and the bound all "
            "of it. Give --prompt-tokens (or --data) and --response-tokens."
        )
    for problem in verl_problems(case.row):
        yield f"verl will reject this: {problem.cause} Fix: {problem.fix}"
