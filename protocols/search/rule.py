"""Pick a search's next slot, as a pure function of its protocol, its runs and the time left."""

from collections.abc import Sequence
from dataclasses import replace

from .candidates import SearchSpace
from .durations import seconds_to_start
from .evidence import Evidence
from .probed import Advised, advised, next_probing, next_proof
from .runs import NextSlot, Run
from .standings import Standings
from .whole_runs import next_whole_run


def next_slot(
    space: SearchSpace, runs: Sequence[Run], seconds_left: float | None = None
) -> NextSlot | None:
    """The slot to run after these runs. None if the search is over, or the slot would end too late.

    `seconds_left` is None where there is no deadline.
    """
    evidence = Evidence(as_begun(space, runs), runs)
    slot = wanted_slot(Standings(evidence), seconds_left)
    if slot is None:
        return None
    if seconds_left is not None and seconds_left < seconds_to_start(
        evidence, slot.configuration_id
    ):
        return None
    return slot._replace(seconds_left=seconds_left)


def as_begun(space: SearchSpace, runs: Sequence[Run]) -> SearchSpace:
    """The space on the terms of the rule that began the search.

    Version 1 took the fastest as it was measured, and ran no slot but the sealed ones.
    """
    if not any(run.rule_version == 1 for run in runs):
        return space
    most = min(space.max_runs, len(space.candidates) * len(space.seeds))
    return replace(space, max_runs=most, baseline=None, spare_runs=0)


def wanted_slot(known: Standings, seconds_left: float | None) -> NextSlot | None:
    """The best use of the time left. A run that an answer requires is wanted even if it is late."""
    evidence = known.evidence
    if evidence.runs_left <= 0:
        return None
    if probes := known.space.probes:
        if slot := next_probing(evidence, probes, seconds_left):
            return slot
        if isinstance(target := advised(known, probes), Advised):
            return next_proof(evidence, target, seconds_left)
    return next_whole_run(known, seconds_left)
