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
from ..search.replay import replay_problems, wrong_run_problems
from ..store.campaign import open_campaign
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
    problems: list[Problem] = []
    notes: list[str] = []
    corrected: dict[str, str] = {}  # the stored state, by run
    changed: dict[str, Problem] = {}  # the first problem with its evidence, by run
    ranks, own_version = (
        range(history.campaign.sealed_plan.protocol.allocation_nodes),
        version("rlvram"),
    )

    def recompute(run: str) -> RunResult | None:
        """Derive one run's result anew, and note what is wrong with its files."""
        records = History(history.campaign)  # a new one, so that earlier runs' records are freed
        found = [each for n in ranks for each in run_file_problems(records, node_folder(run, n))]
        problems.extend(found)
        # A change to result.json leaves the label alone, since it follows from the other files.
        if of_evidence := [problem for problem in found if problem.place != f"{run}/{RESULT}"]:
            changed[run] = of_evidence[0]
        try:
            memory_only = kept is None or kept.memory_only
            evidence = read_evidence(records.store, run, memory_only=memory_only)
        except BrokenRecordError:
            return None
        if evidence is None:
            return None
        if kept is not None and run not in changed:
            kept.add(run, evidence)
        result, stored = run_result(evidence), records.read(f"{run}/{RESULT}")
        if stored and run not in changed and _verdict(stored) != _verdict(result):
            cause = f"says {_verdict(stored)}, but the evidence gives {_verdict(result)}."
            stored_rule = stored.get("rule_version", 1)
            writer = evidence.launch["versions"]["rlvram"]
            if (stored_rule, writer) == (result["rule_version"], own_version):
                problems.append(Problem(f"{run}/{RESULT}", cause, "trust the evidence."))
            else:
                corrected[run] = stored["state"]
                notes.append(
                    f"{run}/{RESULT}, from rule {stored_rule} of rlvram {writer}, {cause} "
                    f"This audit follows rule {result['rule_version']}."
                )
        return result

    slots = list_slots(history, recompute)
    of_claims = [*wrong_run_problems(history), *claim_problems(history)]
    by_claim = {index: (reason, problem) for index, reason, problem in of_claims}
    for slot in slots:
        run = run_folder(slot.claim, slot.position)
        slot.stored_state = corrected.get(run)
        if slot.claim in by_claim:
            slot.distrust(*by_claim[slot.claim])
        elif run in changed:
            slot.distrust(Reason.EVIDENCE_CHANGED, changed[run])
    summary = Summary(history, slots)
    problems += [problem for _, _, problem in of_claims]
    problems += campaign_problems(history, summary.allocations)
    if summary.search:
        problems += replay_problems(summary.search, {s.claim for s in slots if s.stored_state})
    summary.problems = list(dict.fromkeys(problems))
    summary.notes = notes + [f"{name} is no record." for name in unrelated_files(history)]
    if predictions_unavailable(summary.plan):
        summary.notes.append(UNAVAILABLE_NOTE)
    return summary


def _verdict(result: RunResult) -> str:
    peak = "" if result["peak_mib"] is None else f", {result['peak_mib']} MiB"
    return f"{result['state']} ({result['reason']}{peak})"
