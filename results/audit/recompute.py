"""Recompute every result from the raw evidence, and check every record."""

from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...protocols.errors import Problem
from ...protocols.planning.seals import UNAVAILABLE_NOTE, predictions_unavailable
from ...protocols.vocabulary import Reason
from ..run.evidence import read_evidence
from ..run.result import run_result
from ..store.campaign import Campaign, open_campaign
from ..store.files import BrokenRecordError
from ..store.history import History
from ..store.records import RESULT, RunResult, node_folder, run_folder
from .integrity import campaign_problems, claim_problems, run_file_problems, unrelated_files
from .kept_evidence import KeptEvidence
from .slots import list_slots
from .summary import Summary


def audit_campaign(
    folder: str | Path, queue: Collection[str] | None = None, kept: KeptEvidence[Any] | None = None
) -> Summary:
    """Audit a campaign from its folder. Raises BrokenCampaignError if its plan has changed."""
    history = History(open_campaign(folder), queue)
    runs = _RunAuditor(history.campaign, kept)
    slots = list_slots(history, runs.result)
    of_claims = list(claim_problems(history))
    by_claim = {index: (reason, problem) for index, reason, problem in of_claims}
    for slot in slots:
        run = run_folder(slot.claim, slot.position)
        slot.stored_state = runs.corrected.get(run)
        if slot.claim in by_claim:
            slot.distrust(*by_claim[slot.claim])
        elif run in runs.changed:
            slot.distrust(Reason.EVIDENCE_CHANGED, runs.changed[run])
    summary = Summary(history, slots)
    problems = runs.problems + [problem for _, _, problem in of_claims]
    problems += campaign_problems(history, summary.allocations)
    if summary.search:
        problems += summary.search.replay_problems({s.claim for s in slots if s.stored_state})
    summary.problems = list(dict.fromkeys(problems))
    summary.notes = runs.notes + [f"{name} is no record." for name in unrelated_files(history)]
    if predictions_unavailable(summary.plan):
        summary.notes.append(UNAVAILABLE_NOTE)
    return summary


class _RunAuditor:
    """Recomputes one run's result at a time, and collects what is wrong with its files."""

    def __init__(self, campaign: Campaign, kept: KeptEvidence[Any] | None) -> None:
        self._campaign, self._kept = campaign, kept
        self._version = version("rlvram")
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.corrected: dict[str, str] = {}  # the stored state, by run
        self.changed: dict[str, Problem] = {}  # the first problem with its evidence, by run

    def result(self, run: str) -> RunResult | None:
        history = History(self._campaign)  # a new one, so that earlier runs' records are freed
        ranks = range(self._campaign.plan.protocol.allocation_nodes)
        folders = (node_folder(run, rank) for rank in ranks)
        problems = [each for folder in folders for each in run_file_problems(history, folder)]
        self.problems += problems
        # A change to result.json leaves the label alone, since it follows from the other files.
        if changed := [problem for problem in problems if problem.place != f"{run}/{RESULT}"]:
            self.changed[run] = changed[0]
        try:
            memory_only = self._kept is None or self._kept.memory_only
            evidence = read_evidence(history.store, run, memory_only=memory_only)
        except BrokenRecordError:
            return None
        if evidence is None:
            return None
        if self._kept is not None and not changed:
            self._kept.add(run, evidence)
        result, stored = run_result(evidence), history.read(f"{run}/{RESULT}")
        if stored and not changed and _verdict(stored) != _verdict(result):
            cause = f"says {_verdict(stored)}, but the evidence gives {_verdict(result)}."
            stored_rule = stored.get("rule_version", 1)
            writer = evidence.launch["versions"]["rlvram"]
            if (stored_rule, writer) == (result["rule_version"], self._version):
                self.problems.append(Problem(f"{run}/{RESULT}", cause, "trust the evidence."))
            else:
                self.corrected[run] = stored["state"]
                self.notes.append(
                    f"{run}/{RESULT}, from rule {stored_rule} of rlvram {writer}, {cause} "
                    f"This audit follows rule {result['rule_version']}."
                )
        return result


def _verdict(result: RunResult) -> str:
    peak = "" if result["peak_mib"] is None else f", {result['peak_mib']} MiB"
    return f"{result['state']} ({result['reason']}{peak})"
