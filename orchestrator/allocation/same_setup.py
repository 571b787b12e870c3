"""Hold a campaign to the packages and the GPU model that its first result was measured with."""

import os
from collections.abc import Iterator, Mapping, Sequence

from ...estimate.gpus import find_gpu
from ...monitors.devices.base import Device
from ...protocols.errors import InputError, Problem
from ...protocols.vocabulary import Label, Reason
from ...results.store.campaign import Campaign
from ...results.store.history import History
from ...results.store.records import (
    CLAIMS,
    LAUNCH,
    RESULT,
    Launch,
    TakenClaim,
    claim_record,
    run_folder,
)
from .admission import AllocationEndsError

# A site upgrades these node by node, and its users cannot go back.
_NOT_HELD = ("driver", "cuda_driver", "python")


def require_same_setup(
    campaign: Campaign, versions: Mapping[str, str], devices: Sequence[Device]
) -> None:
    """Other GPUs end this allocation. Other packages raise InputError, as every node has them."""
    require_same_gpu(campaign, devices)
    launches = (launch for _, launch in _runs_that_count(History(campaign)) if launch)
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
    """By the first claim, as an array's tasks start together and none has launched a run yet."""
    claims = (taken for taken, _ in _runs_that_count(History(campaign)) if taken["devices"])
    if not (first := next(claims, None)):
        return
    name, first_name = devices[0]["name"], first["devices"][0]["name"]
    if (find_gpu(name) or name) != (find_gpu(first_name) or first_name):
        raise AllocationEndsError(
            Reason.WRONG_NODE,
            f"{os.uname().nodename} has {name}, but the campaign began on {first_name}. "
            "Choose that GPU with constraint or gpu_type in the site file.",
        )


def _runs_that_count(history: History) -> Iterator[tuple[TakenClaim, Launch | None]]:
    """Those that have a label, or may still get one. A set-up that only failed may be mended."""
    for index in sorted(history.store.numbers(CLAIMS)):
        taken, planned = history.read(claim_record(index)), history.campaign.plan.claims
        if not taken or index >= len(planned):
            continue  # the audit names a damaged or extra claim
        for position in range(len(planned[index].runs)):
            run = run_folder(index, position)
            if result := history.read(f"{run}/{RESULT}"):
                counts = result["state"] != Label.UNRESOLVED
            else:
                counts = taken["allocation"] in history.running_allocations
            if counts:
                yield taken, history.read(f"{run}/{LAUNCH}")
