"""Write a new protocol for the slots that a campaign left unresolved, since no slot runs twice."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...protocols.configuration import Row
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import pinned_file, still_holds
from ...protocols.kept_secrets import concealed
from ...protocols.planning.format_1 import stated
from ...protocols.planning.load import plan_from_document
from ...protocols.planning.pins import OWN_PREFIX, pinned_code_path
from ...protocols.planning.plan import Plan
from ...protocols.planning.seals import configurations_sha256, dump_predictions, prediction_seal
from ...protocols.schema import WHOLE_PLAN_KEYS
from ...protocols.vocabulary import Label, Reason
from ...results.audit.output_files import destination_problems
from ...results.audit.slots import Slot
from ...results.audit.summary import Summary
from ...results.store.campaign import Campaign, open_campaign
from ...results.store.files import create_file
from ..campaign.audit import audit_with_scheduler
from ..campaign.status import StatusReader
from ..freeze.pin import moved_document
from ..inputs.own_code import IN_FOLDER
from .budget import reserved_gpu_hours

_NOT_INHERITED = {*WHOLE_PLAN_KEYS, "specified_at_utc"}
# A slot that ended for one of these reasons will end so again, unless the user does this first.
_FIX_FOR_REASON: dict[str, str] = {
    Reason.TIMEOUT: "raise payload_timeout_seconds and wall_minutes_per_allocation, and the cap",
    Reason.NO_TIME_LEFT: "raise wall_minutes_per_allocation, and the cap",
    Reason.HOST_MEMORY: "raise host_memory_mib",
    Reason.CONFIGURATION: "correct what the run's log names",
    Reason.WRONG_SETTINGS: "correct what kept the settings from arriving",
    Reason.NO_STEP_EVIDENCE: "make the trainer report its steps",
    Reason.GPU_UNUSED: "make the trainer use its GPUs",
    Reason.WRONG_GPU: "make the trainer keep to the GPUs that it is given",
}


@dataclass(frozen=True)
class FollowUp:
    """The parent's unresolved slots, and the plan that runs them: None if there are none."""

    parent: Summary
    slots: list[Slot]
    plan: Plan | None


def write_follow_up(folder: Path, out: Path) -> FollowUp:
    """Write a campaign's follow-up to a new file. Its warnings say what to check before it runs."""
    exists = Problem(str(out), "exists, and is never overwritten.", "give another name with --out.")
    refuse([exists] if os.path.lexists(out) else destination_problems(out))
    _refuse_while_at_work(open_campaign(folder))
    parent = audit_with_scheduler(folder)
    if not (slots := unresolved_slots(parent)):
        return FollowUp(parent, [], None)
    notes = list(_warnings(parent, slots))
    source = parent.plan
    if not source.path.parent.is_dir():  # a campaign may be copied without its protocol's folder
        notes.append(f"{source.path.parent} is gone, so relative paths now start at {out.parent}.")
        source = replace(source, path=out.parent / source.path.name)
    document = _inherited_keys(source, out, notes) | _slot_keys(parent, slots)
    document |= _pins(source, out.parent, notes)
    rows = plan_from_document(document, out).configurations
    document = concealed(document | _seals(parent.campaign, rows), out.parent)
    plan = plan_from_document(document, out)
    if not create_file(out, plan.content):
        raise InputError(exists)
    return FollowUp(parent, slots, replace(plan, warnings=notes + plan.warnings))


def unresolved_slots(summary: Summary) -> list[Slot]:
    """List the slots to run again: in a search, those of candidates whose run was unresolved."""
    unresolved = [slot for slot in summary.slots if slot.state == Label.UNRESOLVED and slot.counts]
    if summary.answer is None:
        return unresolved
    taken = {choice["claim"] for choice in summary.answer.choices} - set(summary.untaken_claims)
    lost = {slot.configuration_id for slot in unresolved if slot.claim in taken}
    advised = lost - summary.campaign.sealed_plan.configurations.keys()  # by probes
    undecided = lost.intersection(summary.answer.undecided) | advised - {
        summary.answer.configuration_id
    }
    wanted = (slot for slot in unresolved if slot.configuration_id in undecided)
    # A search may have run one seed several times, and a follow-up has one slot for it.
    return list({(slot.configuration_id, slot.seed): slot for slot in wanted}.values())


def _refuse_while_at_work(campaign: Campaign) -> None:
    status, place = StatusReader(campaign).read(), str(campaign.folder)
    could_start_more = status.summary.untaken_claims and not status.summary.stopped
    if (error := status.activity.error) and could_start_more:
        cause = f"may still be at work: Slurm did not answer ({error})."
        raise InputError(Problem(place, cause, "try where squeue works, or `rlvram stop` it."))
    if status.at_work:
        cause = "is still at work, so what stays unresolved is not known yet."
        raise InputError(Problem(place, cause, "wait for it, or end it with `rlvram stop`."))


def _warnings(parent: Summary, slots: list[Slot]) -> Iterator[str]:
    if parent.problems:
        yield "The campaign fails its audit; `rlvram audit` says why."
    if parent.rehearsal:
        yield "The campaign is a rehearsal: its other slots have only simulated labels."
    for reason, count in Counter(slot.reason for slot in slots).items():
        if fix := _FIX_FOR_REASON.get(reason):
            ended = f"{count:,} of the slots ended as {reason}"
            yield f"{ended}, which is likely to repeat as things are: first {fix}."
    untaken = set(parent.untaken_claims)
    if parent.answer and not parent.answer.finished:
        yield "The search has not ended, and may still run some of these slots itself."
    elif count := sum(slot.claim in untaken for slot in slots):
        yield (
            f"{count:,} of the slots never began, so the campaign itself can still run them. "
            "Do one or the other."
        )


def _inherited_keys(parent: Plan, out: Path, notes: list[str]) -> dict[str, Any]:
    moved, home = moved_document(parent, out.parent), parent.path.parent.resolve()
    document = {key: value for key, value in moved.items() if key not in _NOT_INHERITED}
    elsewhere = home != out.parent.resolve()
    if elsewhere and parent.protocol.script:
        raise InputError(Problem(str(out), "is not where the script runs.", f"put it in {home}."))
    if elsewhere and parent.protocol.framework.is_users_command:
        document["trainer"] = {"command": [*IN_FOLDER, str(home), *moved["trainer"]["command"]]}
        notes.append(
            f"The command first goes to {home}, where it ran. `freeze` pins a new file there "
            "only with --pin, and a container must be given that folder."
        )
    return document | {
        "group": f"{parent.name[:100]}_follow_up",
        "parent_protocol_sha256": parent.protocol_sha256,
        "follows_protocol_sha256": parent.protocol_sha256,
    }


def _slot_keys(parent: Summary, slots: list[Slot]) -> dict[str, Any]:
    """The keys that plan exactly these slots."""
    protocol, seeds_of = parent.plan.protocol, defaultdict(set)
    for slot in slots:
        seeds_of[slot.configuration_id].add(slot.seed)
    seeds = {slot.seed for slot in slots}
    runs_in_claim = Counter(slot.claim for slot in slots)
    whole_pairs = set(runs_in_claim.values()) == {2}  # half a pair cannot run as a pair
    claims = len(runs_in_claim) if whole_pairs else len(slots)
    cap = protocol.resource_cap
    gpu_hours = reserved_gpu_hours(
        claims, protocol.allocation_gpus, cap.wall_minutes_per_allocation
    )
    rows = (row for name, row in parent.plan.configurations.items() if name in seeds_of)
    return {
        "design": "paired" if whole_pairs else "single",
        "configurations": [_row_columns(row, parent.plan) for row in rows],
        "evaluation_seeds": sorted(seeds),
        "skipped_seeds": {n: sorted(seeds - own) for n, own in seeds_of.items() if own != seeds},
        "resource_cap": cap.model_dump(exclude_unset=True, exclude={"initial_allocations"})
        | {"maximum_reserved_gpu_hours": gpu_hours},
    }


def _row_columns(row: Row, parent: Plan) -> dict[str, Any]:
    """Write out a row as it ran, without the values that the protocol gives to every row."""
    protocol, own = parent.protocol, row.model_extra or {}
    columns = {key: value for key, value in stated(row).items() if value is not None or key in own}
    left_out = {"device_capacity_mib", "margin_limit_mib"}
    for column, value in (
        ("model_id", protocol.model),
        ("accelerator", protocol.accelerator),
        ("gpu_monitor_interval_ms", protocol.gpu_monitor_interval_ms),
    ):
        if columns.get(column) == value:
            left_out.add(column)
    if not protocol.framework.is_users_command:
        # A table's further columns, which its trainer never saw.
        left_out |= own.keys() - set(protocol.framework.own_columns)
    if (model := row.model_id) and model != protocol.model and _is_beside(model, parent):
        columns["model_id"] = str((parent.path.parent / model).resolve())
    return {key: value for key, value in columns.items() if key not in left_out}


def _is_beside(name: str, plan: Plan) -> bool:
    return not Path(name).is_absolute() and (plan.path.parent / name).exists()


def _pins(parent: Plan, folder: Path, notes: list[str]) -> dict[str, dict[str, str]]:
    """Keep the parent's pins that still hold. `run` checks the files under a site's data root."""
    data, code = parent.protocol.data_sha256, parent.protocol.implementation_sha256

    def moved(name: str) -> str:
        if name.startswith(OWN_PREFIX) or not _is_beside(name, parent):
            return name
        return os.path.relpath(parent.path.parent.resolve() / name, folder.resolve())

    checked = {name: data[name] for name in data if (parent.path.parent / name).exists()}
    lost = {
        name
        for name, digest in (checked | code).items()
        if not still_holds(pinned_file(pinned_code_path(name, parent), digest))
    }
    notes += [
        f"{name} has changed or is missing, so it is no longer pinned."
        for name in sorted(lost)
        if not name.startswith(OWN_PREFIX)
    ]
    if any(name.startswith(OWN_PREFIX) for name in lost):
        notes.append("The campaign pinned another version of rlvram; `freeze` pins this one.")
        lost |= {name for name in code if name.startswith(OWN_PREFIX)}
    return {
        key: {moved(name): digest for name, digest in pins.items() if name not in lost}
        for key, pins in (("data_sha256", data), ("implementation_sha256", code))
    }


def _seals(parent: Campaign, rows: dict[str, Row]) -> dict[str, Any]:
    """Copy the parent's predictions for these rows, and seal them if the parent's were sealed."""
    protocol = parent.plan.protocol
    predictions = {
        method: kept
        for method, by_id in parent.predictions.items()
        if (kept := {name: by_id[name] for name in rows if name in by_id})
    }
    seals: dict[str, Any] = {"predictions": dump_predictions(predictions)}
    if predictions and (protocol.prediction_seal_sha256 or protocol.original_protocol):
        seals["prediction_seal_sha256"] = prediction_seal(predictions, rows)
    if protocol.configurations_sha256:
        seals["configurations_sha256"] = configurations_sha256(rows)
    return seals
