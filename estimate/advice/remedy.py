"""Find the smallest change that makes a configuration fit.

A split of the batch that changes the loss is changed only if nothing else fits.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

from ...protocols.vocabulary import Label
from ..calibration.estimator import Estimator, Prediction, Remedy
from ..calibration.refusals import refusals
from ..memory.case import Case
from ..objections import objections
from .changes import Change, more_gpus, setting_ladders, split_effects

_MOST_CHANGES = 8

Ladders = Callable[[Case], Iterable[list[Change]]]


def needs_remedy(prediction: Prediction) -> bool:
    """Whether the run is expected to fail or to pass the margin, even if that is not sure."""
    return prediction.verdict == "no" or prediction.predicted_state != Label.WITHIN_MARGIN


def with_remedy(case: Case, prediction: Prediction, estimator: Estimator) -> Prediction:
    """Add a remedy. Other settings are preferred to more GPUs, and a sure fit to a likely one.

    On each number of GPUs, the splits that change the loss are held for as long as anything fits.
    """
    effects = split_effects(case)
    for start in ([], *([change] for change in more_gpus(case))):
        for held, sure in product([set(effects), set()] if effects else [set()], (True, False)):
            lacking = partial(_lacking_mib, estimator, sure)
            if changes := search_changes(case, lacking, start=start, held=held):
                splits = {change.splits for change in changes}
                notes = [
                    f"This changes the training, as nothing else fits. {effect.sentences()}"
                    if stage in splits
                    else f"The split is left alone. {effect.sentences()}"
                    for stage, effect in effects.items()
                    if stage in splits or prediction.binding_stage == stage
                ]
                return replace(prediction, remedy=_remedy(case, changes, estimator, notes))
    return prediction


def search_changes(
    case: Case,
    lacking_mib: Callable[[Case], float],
    *,
    start: Sequence[Change] = (),
    held: Collection[str] = (),
    ladders: Ladders = setting_ladders,
) -> list[Change]:
    """Extend `start` to changes after which `lacking_mib` is 0. Empty if none are found.

    The search is greedy: it adds the most helpful change until nothing is lacking, and then drops
    the needless ones. It skips the splits of the `held` updates, and what verl would newly refuse.
    """
    known_objections = len(objections(case))

    def lacking_after(changes: Sequence[Change]) -> float:
        other = changed(case, changes)
        if any(refusals(other)) or len(objections(other)) > known_objections:
            return math.inf
        return lacking_mib(other)

    def best_addition(changes: list[Change]) -> tuple[list[Change], float]:
        best, least = changes, math.inf
        for ladder in ladders(changed(case, changes)):
            before = math.inf
            for change in (each for each in ladder if each.splits not in held):
                lacking = lacking_after([*changes, change])
                if lacking < least:
                    best, least = [*changes, change], lacking
                if not lacking:
                    return best, least
                if before <= lacking < math.inf:
                    break  # a larger change of this setting saves no more
                before = min(before, lacking)
        return best, least

    changes, lacking = list(start), lacking_after(start)
    while lacking and len(changes) < _MOST_CHANGES:
        best, least = best_addition(changes)
        if least >= lacking:
            return []
        changes, lacking = best, least
    if lacking:
        return []
    for change in list(changes):
        others = [each for each in changes if each is not change]
        if others and not lacking_after(others):
            changes = others
    return changes


def changed(case: Case, changes: Iterable[Change]) -> Case:
    return reduce(lambda each, change: change.applied_to(each), changes, case)


def _remedy(
    case: Case, changes: Sequence[Change], estimator: Estimator, notes: list[str]
) -> Remedy:
    found = estimator.predict(changed(case, changes))
    by_key = {text.partition("=")[0]: text for each in changes for text in each.overrides}
    settings = {name: value for each in changes for name, value in each.columns.items()}
    return Remedy(settings, list(by_key.values()), found.verdict, found.peak_mib, notes)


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
    if found.kv_cache_mib < found.kv_needed_mib:  # no other saving makes up for this
        over += found.excess_mib + limit
    return 1 + over
