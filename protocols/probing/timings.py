"""What one start-up's timings say about the seconds of a whole step."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from .choices import Choices, Offload, Split
from .intervals import mean, scatter
from .memory import LOADS, MAY_LOAD, Memory, case_of
from .records import OK, REAL, ProbeResult
from .stages import ROLLOUT, WEIGHT_SYNC

USUAL_NOISE, LEAST_NOISE = 0.07, 0.01  # of one timing, as a share of it
_COMPILING = math.log(1.3)  # a first timing that is this much slower than all the others is dropped
_ENOUGH_DEGREES = 8  # with fewer, a stage's noise is taken from all the stages together


class Estimate(NamedTuple):
    """Seconds of a whole step, with the standard error of their logarithm."""

    seconds: float
    error: float
    degrees: float  # 0 if nothing was timed twice, so that the error is only a guess


class Timings:
    """The timings of one start-up. Those of another have an offset, and another real batch."""

    def __init__(self, choices: Choices, results: Sequence[ProbeResult]) -> None:
        self._choices = choices
        self.sequences: dict[str, int] = {}  # what each stage replays
        self.calls: dict[str, dict[Split, int]] = {stage: {} for stage in choices.stages}
        self.logs: dict[str, dict[Split, list[float]]] = {stage: {} for stage in choices.stages}
        self.rollouts: list[tuple[int, float]] = []  # prompts and seconds; the first is a warm-up
        # The place of each of `logs` among its stage's timings.
        self._turns: dict[str, dict[Split, list[int]]] = {stage: {} for stage in choices.stages}
        self._syncs: list[float] = []
        self._moves: dict[str, list[tuple[Offload, float]]] = {}
        for result in results:
            if result["outcome"] == OK and result["seconds"]:
                self._add(result, max(1e-6, result["seconds"] - result["moving_seconds"]))
        for stage, logs in self.logs.items():
            for split, each in logs.items():
                if len(each) > 1 and each[0] > max(each[1:]) + _COMPILING:
                    del each[0], self._turns[stage][split][0]
        self._scatter = {stage: scatter(logs.values()) for stage, logs in self.logs.items()}

    def _add(self, result: ProbeResult, working: float) -> None:
        stage, split, offload, _ = case_of(self._choices, result)
        self._moves.setdefault(stage, []).append((offload, result["moving_seconds"]))
        if stage == ROLLOUT:
            self.rollouts.append(
                (result["sequences"] or self._choices.job["step_prompts"], working)
            )
        elif stage == WEIGHT_SYNC:
            self._syncs.append(working)
        elif split and result["batch"] == REAL:
            whole = self._choices.job["step_sequences"][stage]
            sequences = result["sequences"] or whole
            if stage not in self.sequences:  # a stage's first call may compile
                self.sequences[stage] = sequences
            elif sequences == self.sequences[stage]:
                self.logs[stage].setdefault(split, []).append(math.log(working * whole / sequences))
                self._turns[stage].setdefault(split, []).append(sum(self.calls[stage].values()))
                self.calls[stage][split] = self.calls[stage].get(split, 0) + 1

    def noise(self, stage: str) -> tuple[float, int]:
        """The standard deviation of one timing's logarithm, and its degrees of freedom."""
        squares, degrees = self._scatter.get(stage, (0.0, 0))
        if degrees < _ENOUGH_DEGREES:
            squares = math.fsum(each for each, _ in self._scatter.values())
            degrees = sum(each for _, each in self._scatter.values())
        return max(LEAST_NOISE, math.sqrt(squares / degrees)) if degrees else USUAL_NOISE, degrees

    def working(self, stage: str, split: Split) -> Estimate | None:
        """A training stage of a whole step, without the time that offload takes."""
        logs = self.logs[stage].get(split)
        return self._estimate(stage, logs) if logs else None

    def in_turns(self, stage: str, one: Split, other: Split) -> tuple[Estimate, Estimate] | None:
        """Two splits' times while both were being timed, so that a drift is not taken for a gain.

        None if all the timings of one came before the other's.
        """
        ones, others = (self._turns[stage].get(split) for split in (one, other))
        if not (ones and others and ones[0] < others[-1] and others[0] < ones[-1]):
            return None
        return (
            self._estimate(stage, self.logs[stage][one][_around(ones, others)]),
            self._estimate(stage, self.logs[stage][other][_around(others, ones)]),
        )

    def whose_turn(self, stage: str, *splits: Split) -> Split:
        """The one of these timed splits whose last timing is the oldest."""
        return min(splits, key=lambda split: self._turns[stage][split][-1])

    def _estimate(self, stage: str, logs: list[float]) -> Estimate:
        noise, degrees = self.noise(stage)
        return Estimate(math.exp(mean(logs)), noise / math.sqrt(len(logs)), degrees)

    def moving_seconds(self, stage: str, offload: Offload, memory: Memory) -> float:
        """The time that offload adds to a stage, taken to grow with the MiB that it moves."""
        moves = self._moves.get(stage, [])
        same = [seconds for each, seconds in moves if each == offload]
        if len(same) > 2:
            return mean(same)
        names = LOADS.get(stage) or MAY_LOAD.get(stage, ())

        def moved(on: Offload) -> float:
            return math.fsum(max(1, memory.state_mib.get(name, 1)) for name in names if name in on)

        if stage not in LOADS and len({moved(each) for each, _ in moves}) < 2:
            # What it moves may be no column's, such as a reference model of its own.
            return mean([seconds for _, seconds in moves]) if moves else 0
        fixed = [seconds for each, seconds in moves if not moved(each)]
        base = mean(fixed) if fixed else 0
        total = math.fsum(moved(each) for each, _ in moves)
        added = math.fsum(seconds - base for each, seconds in moves if moved(each))
        return max(0, base + moved(offload) * added / total) if total else base

    def sync_seconds(self) -> float:
        return min(self._syncs, default=0)

    def rollout_seconds(self) -> float:
        """The generation of a whole step, roughly if only a part of the batch was timed."""
        if not self.rollouts:
            return 0
        prompts = self.rollouts[-1][0]
        timed = [seconds for count, seconds in self.rollouts[1:] if count == prompts]
        seconds = mean(timed) if timed else self.rollouts[-1][1]
        return seconds * rollout_growth(self._choices.job["step_prompts"] / prompts)

    def step_seconds(self) -> float:
        """About how long a step takes at the fastest splits so far."""
        fastest = (min(map(mean, logs.values())) for logs in self.logs.values() if logs)
        return max(
            1e-6, self.rollout_seconds() + self.sync_seconds() + math.fsum(map(math.exp, fastest))
        )


def _around(turns: list[int], others: list[int]) -> slice:
    """The turns from the last before the others' first to the first after their last."""
    return slice(max(0, bisect(turns, others[0]) - 1), bisect(turns, others[-1]) + 1)


def rollout_growth(factor: float) -> float:
    """A guess of how much longer so many times the prompts take: they are decoded side by side."""
    return math.sqrt(factor)
