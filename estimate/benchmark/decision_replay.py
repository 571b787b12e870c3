"""Replay RLVRAMBench's decision study: which candidates does a rule approve, at what cost?"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...protocols.reading.tables import read_table
from ...protocols.vocabulary import Label
from ..calibration.constants import Observation
from ..calibration.estimator import Estimator
from ..calibration.measurements import DATA
from ..observations import published_observations, published_without

BUDGETS = (0, 1, 2, 3)  # screening attempts for each case
_HEADROOM_GUARD_MIB = 36864


@dataclass(frozen=True)
class Candidate:
    """A configuration to approve or reject, with what a rule may know of it."""

    evaluated: Observation  # labelled by the three evaluation runs, which no rule sees
    donor: Observation  # an earlier measurement that a rule may copy from
    donor_attempts: int
    screen: str  # the state of the one screening run


@dataclass(frozen=True)
class Decision:
    """A rule's answer for one candidate, before any screening run."""

    approved: bool
    screens: bool = True  # whether the rule spends an attempt on it, budget allowing


Rule = Callable[[Sequence[Candidate]], list[Decision]]


def _source_copy(case: Sequence[Candidate]) -> list[Decision]:
    return [Decision(each.donor.state == Label.WITHIN_MARGIN) for each in case]


def _headroom_guard(case: Sequence[Candidate]) -> list[Decision]:
    peaks = [each.donor.peak_mib for each in case]
    return [Decision(peak is not None and peak <= _HEADROOM_GUARD_MIB) for peak in peaks]


def _direct_screen(case: Sequence[Candidate]) -> list[Decision]:
    return [Decision(approved=False) for _ in case]


def _rlvram(case: Sequence[Candidate]) -> list[Decision]:
    """Calibrate without the case's model, correct from its donors, and screen only `measure`."""
    others = published_without(case[0].evaluated.case.model.model_id)
    estimator = Estimator(others, own=[each.donor for each in case])
    verdicts = [estimator.predict(each.evaluated.case).verdict for each in case]
    return [Decision(verdict == "fits", screens=verdict == "measure") for verdict in verdicts]


RULES: dict[str, Rule] = {
    "source_copy": _source_copy,
    "headroom_guard": _headroom_guard,
    "direct_screen": _direct_screen,
    "rlvram": _rlvram,
}


def decision_cases() -> list[list[Candidate]]:
    """Each case's candidates, in the order in which they are screened."""
    by_id = {each.case.row.configuration_id: each for each in published_observations()}
    attempts = _read("decision_attempts.csv")
    screens = {row["candidate_id"]: row["state"] for row in attempts if row["role"] == "screen"}
    cases: dict[str, list[Candidate]] = {}
    for row in sorted(_read("decision_candidates.csv"), key=lambda r: int(r["query_position"])):
        candidate = Candidate(
            evaluated=by_id[row["candidate_id"]],
            donor=by_id[row["donor_configuration_id"]],
            donor_attempts=int(row["donor_recorded_attempts"]),
            screen=screens[row["candidate_id"]],
        )
        cases.setdefault(row["case_id"], []).append(candidate)
    return list(cases.values())


def _read(name: str) -> list[dict[str, str]]:
    return [row.cells for row in read_table(DATA / name, ["candidate_id"]).rows]


def replay(rule: Rule, cases: Sequence[Sequence[Candidate]]) -> dict[str, Any]:
    """Score a rule at each budget. Recall is averaged over the cases, and the rest is summed."""
    decisions = [rule(case) for case in cases]
    scores: dict[str, list[float]] = defaultdict(list)
    for budget in BUDGETS:
        counts = [_count(*each, budget) for each in zip(cases, decisions, strict=True)]
        total = sum(counts, Counter[str]())
        recalls = [each[Label.WITHIN_MARGIN] / each["usable"] for each in counts if each["usable"]]
        scores["recall"].append(fmean(recalls))
        scores["approved"].append(total["approved"])
        scores["approved_failures"].append(total[Label.MEMORY_FAILURE])
        scores["approved_above_margin"].append(total[Label.ABOVE_MARGIN])
        scores["attempts"].append(total["attempts"])
    donors = sum(each.donor_attempts for case in cases for each in case)
    return {**scores, "donor_attempts": 0 if rule is _direct_screen else donors}


def _count(case: Sequence[Candidate], decisions: Sequence[Decision], budget: int) -> Counter[str]:
    """Count one case's attempts, usable candidates, and approvals in all and by true label."""
    counts: Counter[str] = Counter()
    for candidate, decision in zip(case, decisions, strict=True):
        approved = decision.approved
        if decision.screens and counts["attempts"] < budget:
            counts["attempts"] += 1
            approved = candidate.screen == Label.WITHIN_MARGIN
        counts["usable"] += candidate.evaluated.state == Label.WITHIN_MARGIN
        counts["approved"] += approved
        counts[candidate.evaluated.state] += approved
    return counts
