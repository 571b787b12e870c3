"""Choose which split to time next, so that time goes where it could change the advice."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from .choices import Split
from .timings import Estimate, Timings

_MATTERS = 0.007  # of a step: two splits that cannot differ by more need no telling apart
_MOST_CALLS = 24
# Standard errors: to tell two splits apart, and to show a gain on the script's own, which has to
# survive the correction for having picked the best.
_APART, _CLEAR = 2.0, 5.0

Entrants = Mapping[str, list[Split]]  # by stage


def opening(
    timings: Timings, entrants: Entrants, own: Mapping[str, Split]
) -> Iterator[tuple[str, Split]]:
    """The timings without which no gain can be shown: own and the largest of its kind, twice."""
    for stage, splits in entrants.items():
        mine = own.get(stage)
        alike = [split for split in splits if mine and split.dynamic == mine.dynamic] or splits
        pair = [split for split in splits if split in (mine, alike[-1])]
        for calls in (1, 2):
            for split in pair if calls == 1 else reversed(pair):  # so that a drift cancels
                if timings.calls[stage].get(split, 0) < calls:
                    yield stage, split


def untimed(
    timings: Timings, entrants: Entrants, own: Mapping[str, Split]
) -> Iterator[tuple[str, Split]]:
    """Splits without a timing, from the largest down, until smaller ones are clearly slower.

    Then the script's own again, which shows whether the machine has become faster meanwhile.
    """
    for stage, splits in entrants.items():
        timed = _timed(timings, stage, splits)
        for dynamic in (False, True):
            alike = [split for split in reversed(splits) if split.dynamic == dynamic]
            best = None
            for split in alike:
                if split not in timed:
                    yield stage, split
                    break
                if best and _lead(best, timed[split]) > _APART * _error(best, timed[split]):
                    break
                best = min(best or timed[split], timed[split])
        if (mine := own.get(stage)) and mine in timed:
            for split in timed:
                if timed[split] < timed[mine] and not timings.in_turns(stage, mine, split):
                    yield stage, timings.whose_turn(stage, mine, split)


def close_calls(
    timings: Timings, entrants: Entrants, own: Mapping[str, Split]
) -> list[tuple[str, Split]]:
    """Splits to time again, with the most seconds of a step at stake first."""
    step_seconds, found = timings.step_seconds(), []
    for stage, splits in entrants.items():
        timed, calls = _timed(timings, stage, splits), timings.calls[stage]
        # verl may tie the kind of batch to another stage's, so each kind keeps a leader.
        kinds = ([each for each in timed if each.dynamic == dynamic] for dynamic in (False, True))
        leaders = [min(kind, key=timed.__getitem__) for kind in kinds if kind]
        for leader in leaders:
            for rival in timed:
                is_rival = rival.dynamic == leader.dynamic or rival in (*leaders, own.get(stage))
                if rival == leader or not is_rival:
                    continue
                both = timed[leader], timed[rival]
                if rival == own.get(stage) and timed[leader] < timed[rival]:
                    split = timings.whose_turn(stage, rival, leader)
                    doubt = _doubt(*(timings.in_turns(stage, leader, rival) or both), _CLEAR)
                else:
                    split = min(rival, leader, key=calls.__getitem__)
                    doubt = _doubt(*both, _APART)
                at_stake = doubt * timed[leader].seconds / step_seconds
                if at_stake > _MATTERS and calls[split] < _MOST_CALLS:
                    found.append((-at_stake / calls[split], stage, split))
    return [(stage, split) for _, stage, split in sorted(found)]


def blurred_leaders(timings: Timings, entrants: Entrants) -> Iterator[tuple[str, Split]]:
    """The fastest splits, until their times are sharp enough to compare with other kernels'."""
    step_seconds = timings.step_seconds()
    for stage, splits in entrants.items():
        timed = _timed(timings, stage, splits)
        if leader := min(timed, key=timed.__getitem__, default=None):
            blur = timed[leader].error * timed[leader].seconds / step_seconds
            if blur > _MATTERS / 2 and timings.calls[stage][leader] < _MOST_CALLS:
                yield stage, leader


def _timed(timings: Timings, stage: str, splits: list[Split]) -> dict[Split, Estimate]:
    return {split: found for split in splits if (found := timings.working(stage, split))}


def _doubt(one: Estimate, other: Estimate, errors: float) -> float:
    """What the gap between two times lacks of so many standard errors."""
    return errors * _error(one, other) - abs(_lead(one, other))


def _lead(leader: Estimate, rival: Estimate) -> float:
    return math.log(rival.seconds / leader.seconds)


def _error(one: Estimate, other: Estimate) -> float:
    return math.hypot(one.error, other.error)
