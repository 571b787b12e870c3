"""Work out what a search has found, from the same runs that its rule is told of."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..probing.advice import holding_length, speedup
from ..probing.history import ProbeSpace
from ..probing.intervals import Interval
from ..probing.startups import failure, next_startup
from ..vocabulary import Label
from .candidates import SearchSpace
from .durations import planned_seconds
from .evidence import NEAR_LIMIT_SHARE, Evidence
from .faults import is_doubtful_fault
from .findings import Basis, Conclusion, Ending, Speedup, Standing
from .probed import Advised, advised
from .rule import as_begun, wanted_slot
from .runs import Coverage, Purpose, Run
from .standings import Standings, mean_speed
from .startups import seen_proofs, seen_startups
from .whole_runs import reports_no_speed


def conclude(space: SearchSpace, runs: Sequence[Run]) -> Conclusion:
    """The answer of a search after these runs, or what it still needs for one."""
    space = as_begun(space, runs)
    known = Standings(Evidence(space, runs))
    wanted = wanted_slot(known, None)
    target = advised(known, space.probes) if space.probes else ""
    must_probe = isinstance(target, str) and bool(wanted and wanted.purpose == Purpose.PROBE)
    if space.probes is None or must_probe:
        found = _of_whole_runs(known)
    elif isinstance(target, Advised):
        found = _of_probes(known, space.probes, target)
    else:
        found = _after_probing_failed(known, space.probes, target)
    if wanted is None:
        found = _completed(known, found, is_over=True)
        if found.configuration_id and not found.used_probes and _was_short_of_time(space, runs):
            note = "The time ran out before the runs did. A longer search may find more."
            found = replace(found, notes=[*found.notes, note])
        return found
    # Name the run that an answer cannot do without: the one that is chosen when time is short.
    needed = (wanted_slot(known, 0) if runs and not must_probe else None) or wanted
    name = needed.configuration_id
    kinds = {Purpose.PROBE: "a start-up that probes", Purpose.PROOF: f"the proof of {name}"}
    words = f"{kinds.get(Purpose(needed.purpose), f'a run of {name}')} with seed {needed.seed}"
    count = max(1, known.evidence.required_runs(name)) + must_probe
    each = planned_seconds(known.evidence, name)
    found = replace(found, wanted=words, seconds_needed=each and math.ceil(each * count))
    return _completed(known, found, is_over=False)


def conclude_whole_runs(space: SearchSpace, runs: Sequence[Run], is_over: bool) -> Conclusion:
    """The answer among the sealed candidates, whichever rule picked the runs."""
    known = Standings(Evidence(space, runs))
    return _completed(known, _of_whole_runs(known), is_over)


def _was_short_of_time(space: SearchSpace, runs: Sequence[Run]) -> bool:
    """Whether a search that is over would have gone on if its last run had had no deadline."""
    *earlier, last = runs
    unhurried = last._replace(chosen=last.chosen._replace(seconds_left=None))
    return wanted_slot(Standings(Evidence(space, [*earlier, unhurried])), None) is not None


def _of_whole_runs(known: Standings) -> Conclusion:
    space, evidence, best = known.space, known.evidence, known.answer
    value = known.merit(best) if best else None
    merits = {each: known.merit(each) for each in space.candidates}
    found = Conclusion(
        baseline_fits=_baseline_fits(known),
        never_timed=[each.configuration_id for each, merit in merits.items() if merit is None],
        undecided=[
            each.configuration_id
            for each, merit in merits.items()
            if (value is None or merit is None or merit > value)
            and not (evidence.is_too_large(each.configuration_id) or known.is_excluded(each))
        ],
    )
    if best is None:
        return found
    name = best.configuration_id
    found = replace(found, configuration_id=name, value=value, basis=Basis.LARGEST)
    if not space.for_speed:
        return found
    others = [each.configuration_id for each in known.open if each is not best]
    ratios = {other: known.speeds.ratio(name, other) for other in others}
    alike = [other for other, ratio in ratios.items() if ratio and ratio.low <= 1 <= ratio.high]
    gain, notes = known.speeds.gain(name), []
    basis = _speed_basis(best is known.baseline, found.baseline_fits, gain)
    if space.left_alone and name not in space.loss_changes:
        notes.append(space.left_alone)
    if basis == Basis.FASTEST and known.baseline:
        notes.append(f"{space.baseline} gave no result, so the answer is not compared with it.")
    if basis == Basis.NO_CLEAR_GAIN and not any(ratios.values()) and others:
        notes.append("No other settings that fit were timed, so there may be faster ones.")
    for other in found.undecided:
        if (lead := known.speeds.ratio(other, name)) and lead.low > 1:
            notes.append(
                f"{other} was faster, but it has not passed the runs that an answer needs."
            )
    return replace(found, basis=basis, speedup=_rounded(gain), not_told_apart=alike, notes=notes)


def _of_probes(known: Standings, probes: ProbeSpace, target: Advised) -> Conclusion:
    space, evidence, (name, settings, advice) = known.space, known.evidence, target
    startups, fits = seen_startups(evidence), _baseline_fits(known)
    fits = advice.own_fits if fits is None else fits  # a run counts for more than probes
    found = Conclusion(
        used_probes=True,
        baseline_fits=fits,
        holds_to_response_tokens=holding_length(probes, startups) if fits is False else None,
        loss_effects=advice.loss_effects,
    )
    if not evidence.is_confirmed(name):
        return found
    found = replace(found, configuration_id=name, settings=settings)
    if not space.for_speed:
        return replace(found, value=space.by_id[name].value, basis=Basis.LARGEST)
    gain = speedup(probes, startups, advice.changes, seen_proofs(evidence))
    basis = _speed_basis(name == space.baseline, fits, gain)
    if basis == Basis.NO_CLEAR_GAIN and next_startup(probes, startups, None, 1):
        found = replace(found, notes=["The probes had more to try than the time and runs allowed."])
    return replace(found, value=mean_speed(evidence, name), basis=basis, speedup=_rounded(gain))


def _after_probing_failed(known: Standings, probes: ProbeSpace, why: str) -> Conclusion:
    found, startups = _of_whole_runs(known), seen_startups(known.evidence)
    if found.baseline_fits is False and startups and not failure(probes, startups):
        found = replace(found, holds_to_response_tokens=holding_length(probes, startups))
    if known.runs:
        why += " The search went on with whole runs."
    return replace(found, notes=[why, *found.notes])


def _baseline_fits(known: Standings) -> bool | None:
    if known.baseline is None:
        return None
    name, evidence = known.baseline.configuration_id, known.evidence
    if evidence.is_too_large(name) or (
        evidence.missing_seeds(name) and known.is_excluded(known.baseline)
    ):
        return False
    return True if evidence.passed(name) and not evidence.has_failed(name) else None


def _speed_basis(is_baseline: bool, baseline_fits: bool | None, gain: Interval | None) -> Basis:
    if is_baseline:
        return Basis.NO_CLEAR_GAIN
    if baseline_fits is False:
        return Basis.BASELINE_TOO_LARGE
    return Basis.FASTER if gain and gain.low > 1 else Basis.FASTEST


def _rounded(gain: Interval | None) -> Speedup | None:
    if gain is None:
        return None
    low, high = math.floor(gain.low * 1e4) / 1e4, math.ceil(gain.high * 1e4) / 1e4
    return Speedup(low=low, estimate=round(gain.estimate, 4), high=high)


def _completed(known: Standings, found: Conclusion, is_over: bool) -> Conclusion:
    """Add what does not depend on how the answer was found."""
    space, evidence, name = known.space, known.evidence, found.configuration_id
    standings = {each: _standing(known, each) for each in (*space.by_id, *evidence.by_name)}
    found = replace(found, notes=[*found.notes, *_lacks_of_memory(evidence)])
    if name is None:
        ending = _why_no_answer(known, standings) if is_over else Ending.UNFINISHED
        return replace(found, standings=standings, ending=ending)
    passed = evidence.passed(name)
    proof = max(passed, key=_how_much_it_shows)
    sealed = name if name in space.by_id else space.baseline  # advice adds to the baseline
    uncovered = Coverage(worst_case=False, stages=[], not_covered=["the worst-case batch"])
    return replace(
        found,
        ending=Ending.ANSWERED if is_over else Ending.UNFINISHED,
        standings=standings | {name: Standing.ANSWER},
        proof=proof.result.coverage or (uncovered if space.worst_case else None),
        proof_choice=next(n for n, run in enumerate(evidence.runs, 1) if run is proof),
        seeds=evidence.passed_seeds(name),
        peak_mib=evidence.peak_mib(name) or None,
        changes_loss=space.loss_changes.get(sealed or "", ""),
        notes=[*found.notes, *_caveats(evidence, name, is_over)],
    )


def _lacks_of_memory(evidence: Evidence) -> Iterator[str]:
    for result in (run.result for run in evidence.runs if run.result.lacked_memory):
        yield (
            f"A run of {result.configuration_id} gave no label ({result.reason}), but it had gone "
            "above the margin or run out of memory. So those settings cannot be the answer."
        )


def _how_much_it_shows(run: Run) -> tuple[bool, bool]:
    coverage = run.result.coverage
    return run.chosen.purpose == Purpose.PROOF, bool(coverage and coverage["worst_case"])


def _caveats(evidence: Evidence, name: str, is_over: bool) -> Iterator[str]:
    missing = evidence.missing_seeds(name)
    if is_over and missing and evidence.is_near_limit(evidence.peak_mib(name)):
        lacking = "time" if evidence.runs_left > 0 else "run"
        lacking = lacking if evidence.can_run(name) else "spare slot"
        seeds = f"seed{'s' if len(missing) > 1 else ''} {', '.join(map(str, missing))}"
        yield (
            f"The peak is within {NEAR_LIMIT_SHARE:.0%} of the limit, where another seed may not "
            f"fit, and no {lacking} was left for {seeds}."
        )
    for run in filter(is_doubtful_fault, evidence.by_name[name]):
        yield (
            f"One run of the answer, with seed {run.chosen.seed}, failed as {run.result.reason}. "
            "Its log may show whether the settings were the cause."
        )


def _standing(known: Standings, name: str) -> Standing:
    evidence = known.evidence
    labels = {result.label for result in evidence.results(name)}
    if Label.MEMORY_FAILURE in labels:
        return Standing.MEMORY_FAILURE
    if Label.ABOVE_MARGIN in labels:
        return Standing.ABOVE_MARGIN
    if evidence.passed(name) and not evidence.has_failed(name):
        return Standing.FITS
    if labels:
        return Standing.UNRESOLVED
    return Standing.RULED_OUT if known.is_excluded(known.space.by_id[name]) else Standing.NOT_TRIED


def _why_no_answer(known: Standings, standings: dict[str, Standing]) -> Ending:
    if reports_no_speed(known):
        return Ending.NO_SPEED
    remaining = {standings[name] for name in known.space.by_id}
    remaining -= {Standing.MEMORY_FAILURE, Standing.ABOVE_MARGIN, Standing.RULED_OUT}
    if not remaining:
        return Ending.NOTHING_FITS
    is_spent = known.evidence.runs_left < known.space.least_seeds
    return (
        Ending.OUT_OF_RUNS if is_spent and remaining != {Standing.UNRESOLVED} else Ending.UNRESOLVED
    )
