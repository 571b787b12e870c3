"""Hold a campaign to the packages and the GPU model that its first result was measured with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...estimate.gpus import find_gpu
from ...monitors.devices.base import Device
from ...protocols.errors import InputError, Problem
from ...protocols.vocabulary import Label, Reason
from ...results.store import records
from ...results.store.campaign import Campaign
from ...results.store.history import History
from ...results.store.records import Launch, RunResult, TakenClaim
from ..nodes.session import AllocationEndsError

# These may differ, because a site upgrades them node by node, and its users cannot go back.
_NOT_HELD = ("driver", "cuda_driver", "python")


class TakenRun(NamedTuple):
    """A run of a taken claim. A record is None if it is damaged, or not yet written."""

    folder: str
    configuration_id: str
    claim: TakenClaim | None
    launch: Launch | None
    result: RunResult | None


def taken_runs(history: History) -> Iterator[TakenRun]:
    """The runs of the campaign's taken claims, in the plan's order. Each is read on demand."""
    taken = set(history.store.numbers(records.CLAIMS))
    for claim in history.campaign.plan.claims:
        for position, planned in enumerate(claim.runs if claim.index in taken else ()):
            run = records.run_folder(claim.index, position)
            result = history.read(f"{run}/{records.RESULT}")  # first, as it is written last
            launch = history.read(f"{run}/{records.LAUNCH}")
            record = history.read(records.claim_record(claim.index))
            yield TakenRun(run, planned.configuration_id, record, launch, result)


def require_same_setup(
    campaign: Campaign, versions: Mapping[str, str], devices: Sequence[Device]
) -> None:
    """End the allocation if its GPUs differ. Raise InputError if its packages do.

    Another node may have the right GPUs, but all nodes have the same packages.
    """
    require_same_gpu(campaign, devices)
    launches = (run.launch for run in _runs_that_count(campaign) if run.launch)
    if not (first := next(launches, None)):
        return
    changes = [
        f"{package} {version}, not {first['versions'][package]}"
        for package, version in versions.items()
        if package not in _NOT_HELD and first["versions"].get(package, version) != version
    ]
    if changes:
        cause = f"has changed since the campaign's first result: it has {'; '.join(changes)}."
        fix = "install the earlier versions again, or start a new campaign with --out."
        raise InputError(Problem("The trainer's environment", cause, fix))


def require_same_gpu(campaign: Campaign, devices: Sequence[Device]) -> None:
    """Compare with the first claim's GPUs, since tasks that start together have no run yet."""
    found = (run.claim["devices"] for run in _runs_that_count(campaign) if run.claim)
    if not (first := next(filter(None, found), None)):
        return
    name, first_name = devices[0]["name"], first[0]["name"]
    if (find_gpu(name) or name) != (find_gpu(first_name) or first_name):
        raise AllocationEndsError(
            Reason.WRONG_NODE,
            f"{os.uname().nodename} has {name}, but the campaign began on {first_name}. "
            "Choose that GPU with constraint or gpu_type in the site file.",
        )


def _runs_that_count(campaign: Campaign) -> Iterator[TakenRun]:
    """The runs that have a label, or may still get one. A set-up that only failed may be mended."""
    history = History(campaign)
    for run in taken_runs(history):
        if not run.claim:
            continue  # the audit names a damaged claim
        if run.result:
            counts = run.result["state"] != Label.UNRESOLVED
        else:
            counts = run.claim["allocation"] in history.running_allocations
        if counts:
            yield run
