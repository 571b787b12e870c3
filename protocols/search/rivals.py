"""Decide which timings to repeat, so that a gain over the baseline can be told from noise."""

from .candidates import Candidate
from .standings import Standings

_PLANNED_TIMINGS, _MOST_TIMINGS = 4, 8  # of the baseline, and of its closest rival
_TIMING_SHARE = 0.6  # of all runs, the most that is kept for repeated timings
_SAFE_GAIN = 1.2  # more timings are unlikely to undo a gain whose interval lies above this
_SMALL_GAIN = 1.05  # a candidate that can at best gain less is not timed again


def unsettled_rival(known: Standings, best: Candidate | None) -> Candidate | None:
    """The change from the baseline that is most worth timing again, if any could be the answer."""
    if not (known.must_beat_baseline and best):
        return None
    speeds, surest = known.speeds, {}
    for each in known.open:
        name = each.configuration_id
        gain, lead = speeds.gain(name), speeds.ratio(name, best.configuration_id)
        if each is known.baseline or not (gain and lead and known.evidence.can_run(name)):
            continue
        timings = min(speeds.count(name), speeds.count(known.space.baseline))
        # A baseline that was timed once may have been lucky, so even a slower rival may be faster.
        seems_faster = lead.estimate > 1 or speeds.count(best.configuration_id) < 2
        may_win = seems_faster and lead.high >= _SMALL_GAIN and timings < _MOST_TIMINGS
        if timings < _timings_wanted(known, best) if each is best else may_win:
            surest[each] = gain.low  # this stays with one rival, as each timing raises it
    return max(surest, key=surest.__getitem__, default=None)


def runs_to_compare(
    known: Standings, best: Candidate | None, rival: Candidate | None, affordable: int
) -> int:
    """The runs to keep for telling a gain from noise, which a screening cannot do."""
    speeds, baseline = known.speeds, known.space.baseline
    if rival is None:  # there is nothing to time again, so the runs go to finding a rival
        return 0
    total = len(known.runs) + affordable
    timings = max(_timings_wanted(known, best, total), known.space.least_seeds)
    of_rival = speeds.count(rival.configuration_id)
    wanted = max(0, timings - speeds.count(baseline)) + max(0, timings - of_rival)
    return min(wanted, int(_TIMING_SHARE * total), total - (3 if has_safe_gain(known, best) else 2))


def _timings_wanted(known: Standings, best: Candidate | None, runs: int = 0) -> int:
    """How often to time the baseline and its rival. A search with many `runs` plans for more."""
    if has_safe_gain(known, best) or known.speeds.is_quiet:
        return 2
    return min(max(_PLANNED_TIMINGS, runs // 3), _MOST_TIMINGS)


def has_safe_gain(known: Standings, candidate: Candidate | None) -> bool:
    gain = known.speeds.gain(candidate.configuration_id) if candidate else None
    return gain is not None and gain.low > _SAFE_GAIN


def to_time_again(known: Standings, rival: Candidate) -> Candidate | None:
    """Of the baseline and its rival, the one with fewer timings."""
    pair = [c for c in (rival, known.baseline) if c and known.evidence.can_run(c.configuration_id)]
    pair = [c for c in pair if known.speeds.count(c.configuration_id) < _MOST_TIMINGS]
    return min(pair, key=lambda each: known.speeds.count(each.configuration_id), default=None)
