"""What the peaks measured so far say about the memory of other settings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import stages
from .choices import Choices, Offload, Split, offload_in, split_in
from .records import OK, OUT_OF_MEMORY, REAL, UNEVEN, WORST_CASE, Probe, ProbeResult
from .stages import OFFLOAD_COLUMNS, SPLIT_COLUMNS

# The state that a stage brings onto the device itself, so that offloading it saves nothing there.
LOADS = {
    stages.ACTOR_UPDATE: OFFLOAD_COLUMNS[:2],
    stages.ACTOR_LOGPROB: OFFLOAD_COLUMNS[:1],
    stages.CRITIC_UPDATE: OFFLOAD_COLUMNS[2:],
    stages.CRITIC_VALUES: OFFLOAD_COLUMNS[2:3],
}
# With LoRA the reference is the actor. A weight sync may take the weights whole, or by the layer.
MAY_LOAD = dict.fromkeys((stages.REFERENCE_LOGPROB, stages.WEIGHT_SYNC), OFFLOAD_COLUMNS[:1])
_NOISE_MIB = 100  # by how much the same probe's peak may differ
DOUBT = 0.01  # a peak that was not measured may be wrong by this share of the limit


class Case(NamedTuple):
    """One stage at one setting. The stages in which the engine is awake have no split."""

    stage: str
    split: Split | None
    offload: Offload
    response_tokens: int | None = None


def case_of(choices: Choices, result: Probe) -> Case:
    stage, settings = result["stage"], {**choices.job["launched"], **result["settings"]}
    split = split_in(stage, settings) if stage in SPLIT_COLUMNS else None
    return Case(stage, split, offload_in(settings), result["response_tokens"])


class Memory:
    """Peaks by stage, as curves over the tokens of a micro batch, shifted by what is offloaded."""

    def __init__(
        self,
        choices: Choices,
        results: Sequence[ProbeResult],
        limit_mib: float,
        capacity_mib: float,
        state_mib: Mapping[str, float] | None = None,  # if it is known from other results
    ) -> None:
        self.choices, self.limit_mib, self.capacity_mib = choices, limit_mib, capacity_mib
        self.measured: dict[Case, float] = {}
        self.resting_mib: dict[Offload, float] = {}
        self.state_mib: dict[str, float] = {}  # what each offload column takes off the device
        self.failures: list[tuple[Case, bool]] = []  # and whether it was for memory
        self._verdicts: dict[Case, bool | None] = {}
        self._curves: dict[tuple[Case, bool], list[tuple[int, float]]] = {}
        for result in results:
            if (
                result["batch"] != REAL
                or result["outcome"] != OK
                or result["stage"] not in SPLIT_COLUMNS
            ):
                self._add(case_of(choices, result), result)
        self.state_mib.update(state_mib or {})

    def _add(self, case: Case, result: ProbeResult) -> None:
        peak, resting = result["peak_mib"], result["resting_mib"]
        is_for_memory = result["batch"] == WORST_CASE or case.split is None
        if result["outcome"] != OK or (is_for_memory and peak is None):
            if result["batch"] != UNEVEN:
                self.failures.append((case, result["outcome"] == OUT_OF_MEMORY))
            return
        if is_for_memory and peak is not None:
            self.measured[case] = max(peak, self.measured.get(case, 0))
        if resting is not None and case.split:
            self.resting_mib[case.offload] = resting
            for name in OFFLOAD_COLUMNS:
                other = self.resting_mib.get(case.offload ^ {name})
                if other is not None and name not in self.state_mib:
                    saved = other - resting if name in case.offload else resting - other
                    self.state_mib[name] = max(0, saved)

    def tokens(self, case: Case) -> int:
        return (
            self.choices.tokens(case.stage, case.split, case.response_tokens) if case.split else 0
        )

    def peak(self, case: Case, hopeful: bool = False) -> float:
        """The expected peak: what is unknown counts against it, or with `hopeful` in its favour."""
        if case in self.measured:
            return self.measured[case]
        curve, tokens = self._curve(case, hopeful), self.tokens(case)
        if not curve:
            return 0 if hopeful else math.inf
        first_tokens, first_peak = curve[0]
        if tokens == first_tokens or (tokens < first_tokens and not hopeful):
            return first_peak
        if len(curve) == 1:
            if hopeful:
                return first_peak if tokens > first_tokens else 0
            resting = min(self.resting_mib.values(), default=0)
            return resting + max(0, first_peak - resting) * tokens / first_tokens
        for below, above in zip(curve, curve[1:]):
            if tokens <= above[0]:
                return below[1] + _slope(below, above) * (tokens - below[0])
        last = curve[-1]
        return last[1] + max(_slope(each, last) for each in _spaced(curve)) * (tokens - last[0])

    def growth(self, case: Case) -> float:
        """How far the expected peak is above the largest one that it is extrapolated from."""
        curve = self._curve(case, hopeful=False)
        return max(0, self.peak(case) - curve[-1][1]) if curve else math.inf

    def may_try(self, case: Case) -> bool:
        """Whether the peaks so far put it inside the margin, and a bad guess would not be fatal."""
        if self.is_barred(case) or self._is_near_a_failure(case):
            return False
        peak, curve = self.peak(case), self._curve(case, hopeful=False)
        if len(curve) < 2:
            return peak <= self.limit_mib or (
                case.split is None
                and peak <= self.capacity_mib * (1 - DOUBT)
                and self.peak(case, hopeful=True) <= self.limit_mib
            )
        # A curve that has been getting steeper is taken to go on so.
        slopes = [_slope(*pair) for pair in zip(curve[-3:], curve[-3:][1:])]
        steeper = min(0.5, 2.5 * (slopes[-1] / slopes[0] - 1)) if slopes[0] > 0 else 0.5
        feared = peak + max(0.1, steeper) * self.growth(case)
        # A line through near points magnifies their noise.
        reach = max(0, self.tokens(case) - curve[-1][0]) / (curve[-1][0] - curve[0][0])
        feared += reach * _NOISE_MIB
        return peak <= self.limit_mib and feared <= self.capacity_mib

    def _is_near_a_failure(self, case: Case) -> bool:
        """Whether its peak is nearer to one that ran out of memory than to any that passed.

        Such a failure shows that there is less room than the limit says, and each costs a start-up.
        """
        passed = max((peak for each, peak in self.measured.items() if each.split), default=0)
        return case.split is not None and any(
            self.peak(case) > max(passed, (passed + self.peak(failed)) / 2)
            for failed, was_memory in self.failures
            if was_memory and failed.split
            if failed.stage != case.stage or self.tokens(case) >= self.tokens(failed)
        )

    def fits(self, case: Case) -> bool | None:
        """Whether its worst case is within the margin. None if the probes leave it open."""
        if case not in self._verdicts:
            self._verdicts[case] = self._verdict(case)
        return self._verdicts[case]

    def own_fits(self, stage: str) -> bool | None:
        return self.fits(Case(stage, self.choices.own[stage], self.choices.own_offload))

    def too_large(self) -> list[str]:
        """The stages in which the script's own settings do not fit."""
        return [stage for stage in self.choices.stages if self.own_fits(stage) is False]

    def _verdict(self, case: Case) -> bool | None:
        if self.is_barred(case, for_memory=True):
            return False
        if self.is_barred(case):
            return None
        if case in self.measured:
            return self.measured[case] <= self.limit_mib
        if self.peak(case, hopeful=True) > self.limit_mib * (1 + DOUBT):
            return False
        was_run = any(each[:2] == case[:2] and each[3] == case[3] for each in self.measured)
        return True if was_run and self.peak(case) <= self.limit_mib else None

    def is_barred(self, case: Case, for_memory: bool = False) -> bool:
        """Whether it cannot run, or it or something no heavier has failed."""
        stage, split, _, response_tokens = case
        if split and not self.choices.holds_a_sequence(stage, split, response_tokens):
            return True
        for failed, was_memory in self.failures:
            launched = failed._replace(offload=self.choices.launched_offload)
            added = failed.offload - launched.offload
            if added and self.measured.get(launched, math.inf) <= self.limit_mib:
                if added <= case.offload and not for_memory:  # so offloading itself failed
                    return True
            elif failed.stage == case.stage and (was_memory or not for_memory):
                # More offload helps only where it takes off what the stage does not load.
                helps = (case.offload - failed.offload).difference(LOADS.get(case.stage, ()))
                is_alike = was_memory or _kind(case) == _kind(failed)
                if is_alike and not helps and self.tokens(case) >= self.tokens(failed):
                    return True
        return False

    def shift(self, stage: str, before: Offload, after: Offload, hopeful: bool = False) -> float:
        """What a stage's peak gains from one set of offloads to another."""
        total = 0.0
        for name in OFFLOAD_COLUMNS:
            if (name in before) == (name in after) or name in LOADS.get(stage, ()):
                continue
            mib = self.state_mib.get(name, math.inf)
            bounds = [-mib if name in after else mib]
            if name in MAY_LOAD.get(stage, ()) or name not in self.state_mib:
                bounds.append(0)
            total += min(bounds) if hopeful else max(bounds)
        return total

    def _curve(self, case: Case, hopeful: bool) -> list[tuple[int, float]]:
        if (case, hopeful) not in self._curves:
            self._curves[case, hopeful] = self._points(case, hopeful)
        return self._curves[case, hopeful]

    def _points(self, case: Case, hopeful: bool) -> list[tuple[int, float]]:
        """Rising (tokens, peak) points, from the probes that are most like this case."""
        same_stage = [each for each in self.measured if each.stage == case.stage]
        same_kind = [each for each in same_stage if _kind(each) == _kind(case)]
        for alike in (
            [each for each in same_kind if each.split == case.split],
            same_kind,
            same_stage,
        ):
            if len({self.tokens(each) for each in alike}) > 1:
                break
        peaks: dict[int, float] = {}
        # Of several points at one size, the one with the nearest offload comes last, and stays.
        for each in sorted(alike, key=lambda each: -len(each.offload ^ case.offload)):
            peak = self.measured[each] + self.shift(case.stage, each.offload, case.offload, hopeful)
            if math.isfinite(peak):
                peaks[self.tokens(each)] = peak
        curve: list[tuple[int, float]] = []
        for tokens, peak in sorted(peaks.items()):
            curve.append((tokens, max(peak, curve[-1][1]) if curve else peak))
        return curve


def _kind(case: Case) -> bool | None:
    return case.split.dynamic if case.split else None


def _slope(below: tuple[int, float], above: tuple[int, float]) -> float:
    return (above[1] - below[1]) / (above[0] - below[0])


def _spaced(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The points to draw a line from to the last. A very near one would give a slope of noise."""
    apart = [point for point in curve[:-1] if point[0] <= 0.8 * curve[-1][0]]
    return apart[-2:] or curve[:1]
