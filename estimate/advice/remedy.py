"""Find the smallest change that makes a configuration fit.

A split of the batch that changes the loss is changed only if nothing else fits.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from ...protocols.vocabulary import Label
from ..calibration.estimator import Estimator, Prediction, Remedy
from ..calibration.refusals import refusals
from ..memory.case import Case
from ..objections import objections
from .changes import (
    Change,
    changed,
    more_gpus,
    overrides_of,
    remedy_ladders,
    repairs,
    split_effects,
)

_MOST_ROUNDS = 3
WITHOUT_CACHE_MIB = 10**9  # no other saving makes up for too small a KV cache

Ladders = Callable[[Case], Iterable[list[Change]]]


def needs_remedy(prediction: Prediction) -> bool:
    """Whether the run is expected to fail or to pass the margin, even if that is not sure."""
    return prediction.verdict == "no" or prediction.predicted_state != Label.WITHIN_MARGIN


def with_remedy(case: Case, prediction: Prediction, estimator: Estimator) -> Prediction:
    """Add a remedy. Other settings are preferred to more GPUs, and a sure fit to a likely one.

    On each number of GPUs, the splits that change the loss are held for as long as anything fits.
    """
    effects = split_effects(case)

    def search(start: list[Change], held: Collection[str], sure: bool = False) -> list[Change]:
        return search_changes(case, partial(_lacking_mib, estimator, sure), start=start, held=held)

    unmended = len(objections(changed(case, [Change(), *repairs(case)])))
    for gpus in ([], *([change] for change in more_gpus(case))):
        start = [*gpus, *repairs(changed(case, gpus))]
        if gpus and len(objections(changed(case, start))) > unmended:
            continue  # the batch does not split over that many
        if not (likely := search(start, ())):  # the laxest search, so the others would fail too
            continue
        held: Collection[str] = effects
        if any(change.splits in effects for change in likely):
            likely, held = (kept, held) if (kept := search(start, held)) else (likely, ())
        may_be_sure = not objections(changed(case, likely))
        changes = (may_be_sure and search(start, held, sure=True)) or likely
        splits = {change.splits for change in changes}
        notes = [
            f"This changes the training, as nothing else fits. {effect.sentences()}"
            if stage in splits
            else f"The split is left alone. {effect.sentences()}"
            for stage, effect in effects.items()
            if stage in splits or prediction.binding_stage == stage
        ]
        if gpus:
            notes.append(f"The job must then ask for {gpus[0].columns['gpu_count']} GPUs.")
        return replace(prediction, remedy=_remedy(case, changes, estimator, notes))
    return prediction


def search_changes(
    case: Case,
    lacking_mib: Callable[[Case], float],
    *,
    start: Sequence[Change] = (),
    held: Collection[str] = (),
    ladders: Ladders = remedy_ladders,
) -> list[Change]:
    """Extend `start` to changes after which `lacking_mib` is 0. Empty if none are found.

    It makes one setting after another as lean as it can, until nothing is lacking. Then it takes
    back all that is not needed. It skips the splits of the `held` updates, and what verl would
    newly refuse.
    """
    base = changed(case, start)
    # A log's run may have broken rules unharmed. Any change makes those count again.
    known_objections = min(len(objections(Change().applied_to(each))) for each in (case, base))

    def lacking(other: Case) -> float:
        if any(refusals(other)) or len(objections(other)) > known_objections:
            return math.inf
        return lacking_mib(other)

    def open_ladders(other: Case) -> list[list[Change]]:
        allowed = (
            [each for each in ladder if each.splits not in held] for ladder in ladders(other)
        )
        return list(filter(None, allowed))

    if not (at_start := lacking(base)):
        return list(start)
    if not (steps := _leaner_until_enough(base, at_start, lacking, open_ladders)):
        return []
    changes = _taken_back(base, steps, lacking)
    for ladder in open_ladders(base) if len(changes) > 1 else ():  # one change may do
        if not (step := _leanest(base, at_start, ladder, lacking))[1]:
            return [*start, *_taken_back(base, [step[0]], lacking)]
    return [*start, *changes]


def _leaner_until_enough(
    case: Case, least: float, lacking: Callable[[Case], float], ladders: Ladders
) -> list[list[Change]]:
    """For each changed setting, its ladder up to the change that is used. Empty if none do."""
    steps = []
    for round_ in range(_MOST_ROUNDS):
        before = least
        for ladder in ladders(case):
            step, left = _leanest(case, least, ladder, lacking)
            # A change may save memory only after another one, so at first it need only do no harm.
            if left < least or (round_ == 0 and left == least < math.inf):
                steps.append(step)
                case, least = step[-1].applied_to(case), left
            if not least:
                return steps
        if round_ and least == before:
            break
    return []


def _leanest(
    case: Case, now: float, ladder: list[Change], lacking: Callable[[Case], float]
) -> tuple[list[Change], float]:
    """The ladder up to its most helpful change, and what is lacking after that one."""
    left = math.inf
    while ladder and (left := lacking(ladder[-1].applied_to(case))) == math.inf:
        ladder = ladder[:-1]
    if left <= now:
        return ladder, left
    # Its end overshoots, as a budget that leaves no KV cache does.
    best: tuple[list[Change], float] = ladder, left
    for count, change in enumerate(ladder[:-1], 1):
        if (left := lacking(change.applied_to(case))) == math.inf:
            continue
        if left >= now:
            break
        best, now = (ladder[:count], left), left
    return best


def _taken_back(
    case: Case, steps: list[list[Change]], lacking: Callable[[Case], float]
) -> list[Change]:
    """Drop the needless changes, the costliest first, and make the others as small as will do."""
    changes = [ladder[-1] for ladder in steps]
    for at in reversed(range(len(changes))):
        if not lacking(changed(case, changes[:at] + changes[at + 1 :])):
            del changes[at], steps[at]
    for at in reversed(range(len(changes))):
        # A setting that changed twice may be back at its own value, and then needs no change.
        for smaller in ([], *([change] for change in steps[at][:-1])):
            if not lacking(changed(case, others := [*changes[:at], *smaller, *changes[at + 1 :]])):
                changes = others
                break
    return changes


def _remedy(
    case: Case, changes: Sequence[Change], estimator: Estimator, notes: list[str]
) -> Remedy:
    found = estimator.predict(changed(case, changes))
    settings = {name: value for each in changes for name, value in each.columns.items()}
    return Remedy(settings, overrides_of(case, changes), found.verdict, found.peak_mib, notes)


def _lacking_mib(estimator: Estimator, sure: bool, case: Case) -> float:
    """Sum the excess of all stages, so that helping any one counts. It is 0 once all fit."""
    found = estimator.predict(case)
    is_expected = found.predicted_state == Label.WITHIN_MARGIN and found.verdict != "no"
    if found.verdict == "fits" or (is_expected and not sure):
        return 0
    limit = found.margin_limit_mib
    over = sum(max(0, mib - limit) for mib in found.stages.values())
    if sure:
        over += max(0, found.upper_mib - limit)
    if found.kv_cache_mib < found.kv_needed_mib:
        over += found.excess_mib + WITHOUT_CACHE_MIB
    return 1 + over
