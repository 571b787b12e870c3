"""From the memory model and measurements to a prediction, its bound and its verdict."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

from ...protocols.configuration import MEMORY_SETTINGS
from ...protocols.vocabulary import Label, Stage
from ..memory.case import Case, defers_reduction
from ..memory.host import host_memory_mib, host_request_mib
from ..memory.lengths import expected_lengths, knows_responses, pessimistic_lengths
from ..memory.moments import STAGE_OF, demand, startup_check_mib
from ..memory.overheads import Constants
from ..memory.volumes import volumes
from ..objections import objections
from .bounds import Allowances, calibrate_allowances
from .constants import LONG_RUN_STEPS, Observation, calibrate_constants
from .corrections import Corrections
from .coverage import Coverage, device_of, other_releases
from .notes import engine_notes, evidence_notes, settings_notes
from .peak_range import is_strict, peak_range, shifted

Verdict = Literal["fits", "measure", "no"]

_KV_ERROR_MIB = 800
_SHORTEST_USEFUL_TOKENS = 16  # a mean below this is no answer that anyone could use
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
    objections: list[str] = field(default_factory=list)  # the notes that rule `fits` out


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
        self._published = list(dict.fromkeys([*training, *sources]))
        self._own = {each: None for each in own if each.is_whole_run}
        self._coverage_by_steps: dict[int, Coverage] = {}
        self._measured: dict[object, list[Observation]] = defaultdict(list)
        for each in dict.fromkeys([*self._published, *self._own]):
            self._measured[_experiment(each.case)].append(each)

    def predict(self, case: Case) -> Prediction:
        lengths, sizes = expected_lengths(case.row), volumes(case)
        engine, shifts = sizes.engine, self._corrections.shifts(case)
        offsets = [shift.estimate_mib for shift in shifts]
        expected = shifted(demand(case, sizes, self.constants), offsets)
        stages: dict[str, int] = {}
        for moment, mib in expected._asdict().items():
            if mib:
                stages[STAGE_OF[moment]] = max(stages.get(STAGE_OF[moment], 0), round(mib))
        check_mib = startup_check_mib(case, sizes)
        if check_mib > case.capacity_mib:
            stages[Stage.INITIALIZING] = max(stages[Stage.INITIALIZING], math.ceil(check_mib))
        peak = max(stages.values())

        seen = self._measured.get(_experiment(case), [])
        # A user's own run had the real lengths of a case that states none.
        measured = [
            each
            for each in seen
            if expected_lengths(each.case.row) == lengths
            or (each in self._own and not knows_responses(case.row))
        ]
        departures = self._coverage(case.row.total_training_steps).departures(case)
        allowance = self.allowances.amd_mib if case.is_amd else self.allowances.nvidia_mib
        bounds = peak_range(case, self.constants, allowance, departures, shifts)
        kv_spare_mib = engine.kv_cache - engine.kv_needed
        least_kv_spare_mib = min(bounds.least_kv_spare_mib, kv_spare_mib - _KV_ERROR_MIB)
        reached = [each.peak_mib or 0 for each in measured]
        upper = math.ceil(max(bounds.upper_mib, max([peak, *reached]) + allowance))
        lower = math.floor(max(0, min(bounds.lower_mib, peak)))

        state = case.label_at(peak)
        failing = [stage for stage, mib in stages.items() if mib > case.capacity_mib]
        binding = failing[0] if failing else max(stages, key=stages.__getitem__)
        excess = max(0, stages[binding] - case.margin_limit_mib)
        if kv_spare_mib < 0:
            state, binding = Label.MEMORY_FAILURE, Stage.INITIALIZING
            excess = math.ceil(-kv_spare_mib)
        too_much_mib = case.margin_limit_mib if is_strict(case, departures) else case.capacity_mib
        verdict: Verdict = "measure"
        if lower > too_much_mib or bounds.most_kv_spare_mib < -_KV_ERROR_MIB:
            verdict = "no"
        elif upper <= case.margin_limit_mib and least_kv_spare_mib >= 0:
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
        objected = objections(case)
        if any(each.is_refusal for each in objected):
            verdict = "no"
        elif objected and verdict == "fits":
            verdict = "measure"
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
                *(each.sentences for each in objected),
                *engine_notes(case, engine, check_mib, -least_kv_spare_mib),
                *evidence_notes(departures, measured, shifts),
                *settings_notes(case),
            ],
            excess_mib=excess,
            accelerator=case.gpu.name,
            lower_mib=lower,
            objections=[each.sentences for each in objected],
            host_request_mib=round(host_request_mib(case)),
        )

    def with_longest_fit(self, case: Case, prediction: Prediction) -> Prediction:
        """Add the largest mean response length at which the case's verdict would be `fits`."""
        row, fits = case.row, prediction.verdict == "fits"
        longest = row.max_response_length
        if row.force_response_length:
            return replace(prediction, fits_up_to_response_tokens=longest if fits else None)
        if not fits and knows_responses(row):
            if prediction.retrospective and prediction.predicted_state != Label.WITHIN_MARGIN:
                return prediction  # nothing shows that shorter responses would have helped
            longest = math.ceil(pessimistic_lengths(row).response_tokens) - 1

        def is_unsure(tokens: int) -> bool:
            return self.predict(case.with_columns(mean_response_tokens=tokens)).verdict != "fits"

        if longest < _SHORTEST_USEFUL_TOKENS < row.max_response_length:
            return prediction
        if is_unsure(min(_SHORTEST_USEFUL_TOKENS, row.max_response_length)):
            return prediction
        if is_unsure(longest):
            longest = bisect_left(range(longest), True, _SHORTEST_USEFUL_TOKENS, key=is_unsure) - 1
        return replace(prediction, fits_up_to_response_tokens=longest)

    def _coverage(self, steps: int) -> Coverage:
        """What completed runs cover. A user's short run does not cover a long one."""
        steps = min(steps, LONG_RUN_STEPS) if self._own else 0
        if steps not in self._coverage_by_steps:
            runs = [*self._published, *(each for each in self._own if each.vouches_for(steps))]
            self._coverage_by_steps[steps] = Coverage([each.case for each in runs if each.peak_mib])
        return self._coverage_by_steps[steps]


def _experiment(case: Case) -> object:
    """Return a key that is equal for two cases that would be the same run."""
    software = case.uses_legacy_trainer, defers_reduction(case)
    settings = _settings(case.row), case.stack.memory_key, software, other_releases(case)
    return settings, case.model.parameter_count, device_of(case)
