"""Find the smallest change that makes a configuration fit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ...frameworks.verl.batch_rules import verl_problems
from ..calibration.estimator import Estimator, Prediction, Remedy
from ..calibration.refusals import refusals
from ..memory.case import Case
from .changes import Change, more_gpus, setting_ladders

_MOST_CHANGES = 8


def with_remedy(case: Case, prediction: Prediction, estimator: Estimator) -> Prediction:
    """Add a remedy. Other settings are preferred to more GPUs, and a sure fit to a likely one."""
    for start in ([], *([change] for change in more_gpus(case))):
        for sure in (True, False):
            search = _Search(case, estimator, sure)
            if changes := search.changes_after(start):
                return replace(prediction, remedy=search.remedy(changes))
    return prediction


class _Search:
    """A greedy search: add the most helpful change until the case fits, then drop needless ones."""

    def __init__(self, case: Case, estimator: Estimator, sure: bool) -> None:
        self._case, self._estimator, self._sure = case, estimator, sure
        self._known_problems = len(list(verl_problems(case.row)))

    def changes_after(self, start: list[Change]) -> list[Change]:
        """Extend `start` to a list of changes that fits. It is empty if none is found."""
        changes, lacking = start, self._lacking_mib(start)
        while lacking and len(changes) < _MOST_CHANGES:
            best, least = self._best_addition(changes)
            if least >= lacking:
                return []
            changes, lacking = best, least
        if lacking:
            return []
        for change in list(changes):
            others = [each for each in changes if each is not change]
            if others and not self._lacking_mib(others):
                changes = others
        return changes

    def remedy(self, changes: Sequence[Change]) -> Remedy:
        prediction = self._estimator.predict(self._changed(changes))
        by_key = {text.partition("=")[0]: text for each in changes for text in each.overrides}
        settings = {name: value for each in changes for name, value in each.columns.items()}
        return Remedy(settings, list(by_key.values()), prediction.verdict, prediction.peak_mib)

    def _best_addition(self, changes: list[Change]) -> tuple[list[Change], float]:
        best, least = changes, float("inf")
        for ladder in setting_ladders(self._changed(changes)):
            before = float("inf")
            for change in ladder:
                lacking = self._lacking_mib([*changes, change])
                if lacking < least:
                    best, least = [*changes, change], lacking
                if not lacking:
                    return best, least
                if before <= lacking < float("inf"):
                    break  # a larger change of this setting saves no more
                before = min(before, lacking)
        return best, least

    def _changed(self, changes: Sequence[Change]) -> Case:
        return reduce(lambda case, change: change.applied_to(case), changes, self._case)

    def _lacking_mib(self, changes: Sequence[Change]) -> float:
        """Sum the excess of all stages, so that helping any one counts. It is 0 once all fit."""
        case = self._changed(changes)
        if any(refusals(case)) or len(list(verl_problems(case.row))) > self._known_problems:
            return float("inf")
        found = self._estimator.predict(case)
        is_expected = found.predicted_state == "within_margin" and found.verdict != "no"
        if found.verdict == "fits" or (is_expected and not self._sure):
            return 0
        limit = found.margin_limit_mib
        over = sum(max(0, mib - limit) for mib in found.stages.values())
        if self._sure:
            over += max(0, found.upper_mib - limit)
        if found.kv_cache_mib < found.kv_needed_mib:  # no other saving makes up for this
            over += found.excess_mib + limit
        return 1 + over
