"""What a search over a script has found, in the script's own terms."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from ....frameworks.verl.keys import COLUMN_KEYS, GPUS_PER_NODE, NODES
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.scripts.columns import given_values, row_columns
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.stage_keys import STAGE_COLUMNS
from ....protocols.planning.plan import Plan
from ....protocols.probing.records import UNEVEN
from ....protocols.search.findings import Speedup
from ....protocols.search.runs import Coverage
from ....protocols.timing import MINUTES_AROUND_RUNS
from ....results.audit.overrides import answer_folder, answer_overrides
from ....results.audit.summary import Summary
from ....results.report.search.facts import split_facts
from ....results.run.script_record import composed_config
from ....results.search.answer import Answer
from .candidates import BASELINE


def _no_proof(*not_covered: str) -> Coverage:
    return Coverage(worst_case=False, stages=[], not_covered=list(not_covered))


@dataclass(frozen=True)
class Recommendation:
    """The overrides to paste, and what they rest on. Its fields are keys of `fit`'s JSON."""

    overrides: list[str] | None = None  # None without an answer; empty if the script needs none
    speedup: Speedup | None = None  # of a whole step; None if the script's own were not timed
    proof: Coverage = field(default_factory=_no_proof)
    headroom_mib: float | None = None  # from the highest seed's peak up to the margin limit
    tokens_per_second: float | None = None
    own_tokens_per_second: float | None = None  # of the script as it is, if it was timed
    longest_response_tokens: float | None = None
    response_cap_tokens: int | None = None
    held: tuple[str, ...] = ()  # columns that the options set in every run, the baseline too
    # The rest are there without an answer too.
    probes: list[dict[str, Any]] = field(default_factory=list)
    gradient_checks: list[dict[str, Any]] = field(default_factory=list)
    startups: int = 0
    allocations: int = 0
    unresolved_runs: list[dict[str, Any]] = field(default_factory=list)
    own_holds_up_to_response_tokens: int | None = None  # only if the script's own do not fit
    splits: list[str] = field(default_factory=list)  # sentences on those that change the loss
    needs_minutes: int | None = None  # of an unfinished search, for its next run


def _held_columns(plan: Plan, script: Script) -> tuple[str, ...]:
    """List the columns in which every candidate differs from the script in the same way."""
    own, *others = plan.configurations.values()
    settings, nodes = script_settings(script), plan.protocol.allocation_nodes
    as_written = Batches(settings, {"gpu_count": own.gpu_count}).columns
    held = [
        name
        for name, value in given_values(own).items()
        if (name in COLUMN_KEYS or name in STAGE_COLUMNS)
        and value != as_written[name]
        and all(row_columns(row).get(name) == value for row in others)
    ]
    sizes = {NODES: nodes, GPUS_PER_NODE: own.gpu_count // nodes}
    if not settings.other_pools and any(settings.count(k) not in (None, sizes[k]) for k in sizes):
        held.append("gpu_count")
    return tuple(held)


def recommendation(summary: Summary, script: Script | None = None) -> Recommendation:
    """Gather the answer from the campaign's records. Only `held` needs the script."""
    if not (answer := summary.answer):
        return Recommendation()
    searched = Recommendation(
        probes=[dict(probe) for probe in answer.probes if probe["batch"] != UNEVEN],
        gradient_checks=[dict(probe) for probe in answer.probes if probe["batch"] == UNEVEN],
        startups=answer.startups,
        allocations=answer.allocations,
        unresolved_runs=[dict(run) for run in answer.unresolved_runs],
        own_holds_up_to_response_tokens=answer.holds_to_response_tokens,
        splits=_split_sentences(summary, answer),
        needs_minutes=None if answer.finished else _needed_minutes(answer),
    )
    if not (name := answer.configuration_id) or not (folder := answer_folder(summary)):
        return searched
    config = composed_config(folder) or {}
    labelled = {row.configuration_id: row for row in summary.configurations}
    own = labelled.get(BASELINE)
    responses = (slot.longest_response_tokens for slot in summary.slots_of[name])
    return replace(
        searched,
        overrides=answer_overrides(summary),
        speedup=answer.speedup,
        proof=answer.proof or _no_proof("The search ran no worst-case batch."),
        headroom_mib=labelled[name].room_mib,
        tokens_per_second=labelled[name].tokens_per_second,
        own_tokens_per_second=own.tokens_per_second if own else None,
        longest_response_tokens=max(filter(None, responses), default=None),
        response_cap_tokens=config.get("data", {}).get("max_response_length"),
        held=_held_columns(summary.campaign.sealed_plan, script) if script else (),
    )


def _needed_minutes(answer: Answer) -> int | None:
    """How long an allocation the next run needs, if an earlier run has shown that."""
    if answer.seconds_needed is None:
        return None
    return math.ceil(answer.seconds_needed / 60) + MINUTES_AROUND_RUNS


def _split_sentences(summary: Summary, answer: Answer) -> list[str]:
    """Say which splits were left alone because they change the loss, and which were changed."""
    sentences = [fact.text for fact in split_facts(answer)]
    held = summary.search.space.left_alone if summary.search else ""
    return [*sentences, held] if held in answer.notes else sentences
