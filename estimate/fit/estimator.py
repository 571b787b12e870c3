"""From the memory model and measurements to a prediction, its bound and its verdict."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...protocols.vocabulary import Label, Stage
from ..memory.lengths import expected_lengths
from ..memory.moments import STAGE_OF, Constants, Moments, demand, startup_check_mib
from ..memory.volumes import Case, host_memory_mib, volumes
from . import notes
from .bounds import calibrate_allowance, high_moments, low_moments
from .constants import Observation, fit_constants
from .corrections import Corrections
from .coverage import Coverage, device_of
from .measurements import settings_key

Verdict = Literal["fits", "measure", "no"]

STAGES = tuple(dict.fromkeys(STAGE_OF.values()))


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
    retrospective: bool  # these settings are among the measurements that it learnt from
    outside: list[str]  # what no measurement covers; each widens the bound
    notes: list[str]


class Estimator:
    """The memory model, fitted to `training` and corrected by `own`, or else by `sources`."""

    def __init__(
        self,
        training: Sequence[Observation],
        sources: Sequence[Observation] = (),
        own: Sequence[Observation] = (),
        fit: tuple[Constants, float] | None = None,  # to `training`, if already known
    ) -> None:
        fit = fit or (fit_constants(tuple(training)), calibrate_allowance(training))
        self.constants, self.allowance_mib = fit
        self._corrections = Corrections(self.constants, sources, own)
        seen = list(dict.fromkeys([*training, *sources, *own]))
        self._coverage = Coverage([each.case for each in seen])
        self._measured: dict[object, list[Observation]] = defaultdict(list)
        for each in seen:
            self._measured[_experiment(each.case)].append(each)

    def predict(self, case: Case) -> Prediction:
        lengths = expected_lengths(case.row)
        engine, actor = volumes(case, lengths)
        shifts = self._corrections.shifts(case)
        offsets = [shift.estimate_mib for shift in shifts]
        stages = _by_stage(_shifted(demand(case, engine, actor, self.constants), offsets))
        check_mib = startup_check_mib(case, engine, actor)
        if check_mib > case.capacity_mib:
            stages[Stage.INITIALIZING] = max(stages[Stage.INITIALIZING], math.ceil(check_mib))
        peak = max(stages.values())

        seen = self._measured.get(_experiment(case), [])
        measured = [each for each in seen if expected_lengths(each.case.row) == lengths]
        departures = self._coverage.departures(case)
        widening = sum(each.widening for each in departures)
        allowance = self.allowance_mib + widening * peak
        high = _shifted(high_moments(case, self.constants), [shift.upper_mib for shift in shifts])
        upper = math.ceil(max(peak, *high, *(each.peak_mib or 0 for each in measured)) + allowance)
        lower = max(_shifted(low_moments(case, self.constants), offsets)) - allowance

        kv_spare = engine.kv_cache - engine.kv_needed
        kv_doubt = self.allowance_mib + widening * engine.weights
        state = case.label_at(peak)
        failing = [stage for stage in STAGES if stages[stage] > case.capacity_mib]
        if kv_spare < 0:
            state, failing = Label.MEMORY_FAILURE, [Stage.INITIALIZING]
        verdict: Verdict = "measure"
        if lower > case.margin_limit_mib or kv_spare < -kv_doubt:
            verdict = "no"
        elif upper <= case.margin_limit_mib and kv_spare >= kv_doubt:
            verdict = "fits"
        state, verdict = _reconciled(state, verdict, {_label(each, case) for each in measured})
        return Prediction(
            configuration_id=case.row.configuration_id,
            model_id=case.model.model_id,
            predicted_state=state.value,
            verdict=verdict,
            peak_mib=peak,
            upper_mib=upper,
            stages={stage.value: mib for stage, mib in stages.items()},
            binding_stage=str(failing[0] if failing else max(STAGES, key=stages.__getitem__)),
            kv_cache_mib=max(0, round(engine.kv_cache)),
            kv_needed_mib=math.ceil(engine.kv_needed),
            device_capacity_mib=case.capacity_mib,
            margin_limit_mib=case.margin_limit_mib,
            host_memory_mib=round(host_memory_mib(case)),
            retrospective=bool(seen),
            outside=[each.what for each in departures],
            notes=[
                *notes.on_engine(case, engine, check_mib, kv_doubt),
                *notes.on_evidence(departures, measured, shifts),
                *notes.on_settings(case),
            ],
        )


def _reconciled(state: Label, verdict: Verdict, labels: set[Label]) -> tuple[Label, Verdict]:
    """Measurements of the very settings go before the model, but never make a verdict `fits`."""
    if not labels:
        return state, verdict
    if Label.WITHIN_MARGIN not in labels:
        worst = Label.MEMORY_FAILURE if Label.MEMORY_FAILURE in labels else Label.ABOVE_MARGIN
        return worst, "no"
    if len(labels) > 1:
        return state, "measure"
    return Label.WITHIN_MARGIN, "measure" if verdict == "no" else verdict


def _experiment(case: Case) -> object:
    """Equal for two cases that would be the same run."""
    settings = settings_key(case.row), case.stack.memory_key
    return settings, case.model.parameter_count, device_of(case)


def _label(observation: Observation, case: Case) -> Label:
    """Under the margin limit of the case, which need not be the one it was measured under."""
    return case.label_at(observation.peak_mib) if observation.peak_mib else observation.state


def _shifted(moments: Moments, offsets: Sequence[float]) -> Moments:
    return Moments(*(mib + offset for mib, offset in zip(moments, offsets, strict=True)))


def _by_stage(moments: Moments) -> dict[Stage, int]:
    stages = dict.fromkeys(STAGES, 0)
    for moment, mib in moments._asdict().items():
        stages[STAGE_OF[moment]] = max(stages[STAGE_OF[moment]], round(mib))
    return stages
