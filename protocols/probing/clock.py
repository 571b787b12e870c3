"""Keep a start-up's probes within its time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median

from .choices import Choices
from .memory import case_of
from .proof_time import proof_length
from .records import OK, REAL, UNEVEN, WORST_CASE, Probe, ProbeOrders, ProbeResult
from .stages import ROLLOUT, SPLIT_COLUMNS
from .timings import Timings, rollout_growth

LEAST_PROBES = 12  # so many are run before any share of the time counts
_CPU_SHARE = 0.42  # of the time that starting took. A CPU's speed says little, so it gets no more
# A stage's first probe is taken to last this share of the start, which held a small step.
_UNSEEN_SHARE, _UNSEEN_ROLLOUT_SHARE = 0.05, 0.25
_PROOF_MARGIN = 1.3  # for its validation, its save, and settings that are not the fastest
_OVERRUN = 1.25  # a probe starts only if it would end in time even when this much slower


class Clock:
    """The time that a start-up has used and has left, and what the next probe would take."""

    def __init__(
        self, orders: ProbeOrders, choices: Choices, results: Sequence[ProbeResult]
    ) -> None:
        self._choices, self._count = choices, len(results)
        self._done = [each for each in (*orders["earlier"], *results) if each["outcome"] == OK]
        self._known_rollout_seconds = orders.get("rollout_to_beat_seconds")
        self.start, self.end = choices.job["seconds_to_start"], orders["seconds"]
        self.now = results[-1]["elapsed_seconds"] if results else self.start
        aim = max(orders.get("aim_seconds", self.end), 1.5 * self.start)
        self.aim = min(self.end, aim if orders["on_gpus"] else self.start * (1 + _CPU_SHARE))
        ends = [self.start, *(each["elapsed_seconds"] for each in results)]
        gaps = [end - begin - (r["seconds"] or 0) for begin, end, r in zip(ends, ends[1:], results)]
        self._between_seconds = max(0, median(gaps)) if gaps else 0

    def allows(self, probe: Probe, share: float | None) -> bool:
        """Whether the probe ends within this share of the time aimed at, or with None in time."""
        seconds = self.seconds_of(probe)
        if self.now + _OVERRUN * seconds >= self.end:
            return False
        if share is None or self._count < LEAST_PROBES:
            return True
        return self.now + seconds <= self.start + share * (self.aim - self.start)

    def keep_for_proof(self, seconds_with_proof: float, timings: Timings) -> None:
        """End earlier if the steps prove so long that the proof needs more than was kept for it."""
        facts = self._choices, self._done, timings
        if self.now + proof_length(*facts, hopeful=True) > seconds_with_proof:
            return  # it needs another allocation anyway
        self.end = min(self.end, seconds_with_proof - _PROOF_MARGIN * proof_length(*facts))
        self.aim = min(self.aim, self.end)

    def share_of(self, seconds: float) -> float:
        """So many seconds, or as many as starting took if that is more, as a share of the aim."""
        return max(seconds, self.start) / max(1e-6, self.aim - self.start)

    def seconds_of(self, probe: Probe) -> float:
        """The last probe that is most like this one, scaled to its work."""
        same_stage = [each for each in self._done if each["stage"] == probe["stage"]]
        alike = [each for each in same_stage if each["batch"] == probe["batch"]]
        alike = alike or [each for each in same_stage if each["batch"] == WORST_CASE]
        if not alike:
            share = _UNSEEN_ROLLOUT_SHARE if probe["stage"] == ROLLOUT else _UNSEEN_SHARE
            return self._between_seconds + share * self.start
        split = case_of(self._choices, probe).split
        same = (each for each in reversed(alike) if case_of(self._choices, each).split == split)
        last = next(same, alike[-1])
        factor, moving = self._work(probe) / self._work(last), last["moving_seconds"]
        if probe["stage"] == ROLLOUT:
            if factor != 1 and self._known_rollout_seconds:  # better than a guess from the warm-up
                return self._between_seconds + self._known_rollout_seconds
            factor = rollout_growth(factor)
        return self._between_seconds + moving + max(0, (last["seconds"] or 0) - moving) * factor

    def _work(self, probe: Probe) -> float:
        stage, split, _, response_tokens = case_of(self._choices, probe)
        if stage not in SPLIT_COLUMNS or not split:
            return probe["sequences"] or 1
        if probe["batch"] == REAL:
            sequences = probe["sequences"] or self._choices.job["step_sequences"][stage]
            return math.ceil(sequences * self._choices.mean_tokens)
        if probe["batch"] == UNEVEN:
            return 2 * self._choices.least_budget(stage)
        return 2 * self._choices.tokens(stage, split, response_tokens)
