"""Where each candidate of a search stands. A label would need every seed, which few are given."""

from collections import Counter
from dataclasses import dataclass

from ....protocols.search.findings import Standing
from ....protocols.vocabulary import Label
from ...audit.slots import LabelledConfiguration
from ...audit.summary import Summary
from ...run.speed import mean_speed
from .runs import SearchRun, search_runs

# Each standing in words, and the label whose shape and colour it shares.
STANDINGS: dict[str, tuple[str, str]] = {
    Standing.ANSWER: ("the answer", Label.WITHIN_MARGIN),
    Standing.FITS: ("within margin", Label.WITHIN_MARGIN),
    Standing.ABOVE_MARGIN: ("above margin", Label.ABOVE_MARGIN),
    Standing.MEMORY_FAILURE: ("out of memory", Label.MEMORY_FAILURE),
    Standing.UNRESOLVED: ("unresolved", Label.UNRESOLVED),
    Standing.RULED_OUT: ("ruled out", Label.UNRESOLVED),
    Standing.NOT_TRIED: ("not tried", Label.UNRESOLVED),
}


@dataclass(frozen=True)
class Tried:
    """A candidate that has had a whole run, with what its runs measured."""

    configuration_id: str
    standing: str
    runs: list[SearchRun]
    peak_mib: float | None  # the highest of the runs that completed; None if one ran out of memory
    room_mib: float | None
    tokens_per_second: float | None
    step_seconds: float | None

    @property
    def words(self) -> str:
        return STANDINGS[self.standing][0]

    @property
    def label(self) -> str:
        return STANDINGS[self.standing][1]


def tried_candidates(summary: Summary) -> list[Tried]:
    """The candidates with a run that has ended: the answer first, and then by their standing."""
    standings = summary.answer.standings if summary.answer else {}
    limit_mib = summary.plan.protocol.memory_margin_limit_mib
    ended: dict[str, list[SearchRun]] = {}
    for run in search_runs(summary):
        if run.has_ended and not run.is_probing:
            ended.setdefault(run.slot.configuration_id, []).append(run)
    found = []
    for name, runs in ended.items():
        standing, slots = standings.get(name, Standing.UNRESOLVED), [run.slot for run in runs]
        if standing in (Standing.NOT_TRIED, Standing.RULED_OUT):  # its choice's record is damaged
            standing = Standing.UNRESOLVED
        peak_mib = max((s.peak_mib for s in slots if s.peak_mib is not None), default=None)
        if standing == Standing.MEMORY_FAILURE:
            peak_mib = None
        room_mib = None if peak_mib is None else limit_mib - peak_mib
        completed = [slot for slot in slots if slot.peak_mib is not None]
        speed = mean_speed([slot.tokens_per_second for slot in completed])
        step = mean_speed([slot.step_seconds for slot in completed])
        found.append(Tried(name, standing, runs, peak_mib, room_mib, speed, step))
    order = list(STANDINGS)
    return sorted(found, key=lambda each: (order.index(each.standing), each.peak_mib or 0))


def shown_rows(summary: Summary) -> list[LabelledConfiguration]:
    """The rows to draw. Those of a search are its tried candidates, judged by the runs they had."""
    if summary.answer is None:
        return summary.configurations
    return [
        LabelledConfiguration(
            configuration_id=each.configuration_id,
            label=each.label,
            peak_mib=each.peak_mib,
            partial_peak_mib=None,
            room_mib=each.room_mib,
            seeds=len(each.runs),
            eligible_seeds=sum(run.slot.state != Label.UNRESOLVED for run in each.runs),
            completed_seeds=sum(run.slot.peak_mib is not None for run in each.runs),
            tokens_per_second=each.tokens_per_second,
            step_seconds=each.step_seconds,
        )
        for each in tried_candidates(summary)
    ]


def untried_counts(summary: Summary) -> dict[str, int]:
    """By their standing in words, how many candidates have had no whole run."""
    tried = {each.configuration_id for each in tried_candidates(summary)}
    standings = summary.answer.standings if summary.answer else {}
    rest = (standing for name, standing in standings.items() if name not in tried)
    return Counter(STANDINGS[standing][0] for standing in rest)
