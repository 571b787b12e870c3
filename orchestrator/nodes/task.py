"""What srun starts on each other node: its checks before the claim, or its part of one run.

It reads its orders from the first line of its input. A later line, or the input's end, ends a run.
"""

import json
import os
import sys
import threading
import time
from dataclasses import replace
from typing import Any, TypedDict

from ...launch.supervisor.client import Interrupts, catch_interrupts
from ...launch.supervisor.descendants import Descendants
from ...launch.trainer import NodePlace
from ...monitors.devices.base import Device, DeviceError
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.vocabulary import Reason
from ...results.store.campaign import Campaign, open_campaign
from ...results.store.records import IDLE_AFTER
from ...slurm.job_nodes import own_address, own_node
from ...slurm.site import Site
from ..run_context import RunOrders
from .session import NodeSession, open_node_session

REPORT_PREFIX = "rlvram-node: "  # a site's prolog may print too
_SHARE_IT = "put the campaign on a file system that every node mounts, with --out."


class Orders(TypedDict):
    """What the head asks of a node. It goes through a pipe, as the site may hold secrets."""

    folder: str
    campaign_id: str
    site: str
    place: dict[str, Any]  # a NodePlace
    run: dict[str, Any] | None  # its RunOrders; None asks for the checks
    versions: dict[str, str]


class Report(TypedDict):
    """What a node's checks found."""

    reason: str  # why the allocation must end; empty if the node is ready
    detail: str
    devices: list[Device]
    versions: dict[str, str]
    at: float  # by its own clock


def main() -> None:
    # A buffer would swallow the later line that ends the run.
    with os.fdopen(0, "rb", buffering=0, closefd=False) as unbuffered:
        orders: Orders = json.loads(unbuffered.readline())
    place, site = NodePlace(**orders["place"]), Site.model_validate_json(orders["site"])
    with catch_interrupts() as interrupts:
        try:
            campaign = _shared_campaign(orders)
            place = replace(place, address=own_address(place.address, place.head_address))
            with open_node_session(campaign, site, place) as node:
                if orders["run"] is None:
                    refuse(node.node_problems())
                    watch, cap = node.watch_idle(), campaign.plan.protocol.resource_cap
                    node.probe_trainer()
                    idle = watch.wait(cap.idle_timeout_seconds, interrupts.arrived)
                    reason = "" if idle["idle"] else Reason.NOT_IDLE
                    return _report(reason, idle["obstacle"], node.devices, node.versions)
                node.versions = orders["versions"]
                sys.exit(not _do_run(campaign, node, RunOrders(**orders["run"]), interrupts))
        except (InputError, DeviceError, OSError) as error:
            _report(Reason.WRONG_NODE, str(error), [], {})
            sys.exit(f"error: {own_node()}: {error}")


def _shared_campaign(orders: Orders) -> Campaign:
    folder = orders["folder"]
    try:
        campaign = open_campaign(folder)
    except (InputError, OSError):
        raise InputError(Problem(folder, "cannot be seen from this node.", _SHARE_IT)) from None
    if campaign.header["campaign_id"] != orders["campaign_id"] or not os.access(folder, os.W_OK):
        raise InputError(Problem(folder, "is read-only here, or another folder.", _SHARE_IT))
    return campaign


def _report(reason: str, detail: str, devices: list[Device], versions: dict[str, str]) -> None:
    report = Report(
        reason=reason, detail=detail, devices=devices, versions=versions, at=time.time()
    )
    print(f"\n{REPORT_PREFIX}{json.dumps(report)}", flush=True)


def _do_run(
    campaign: Campaign, node: NodeSession, orders: RunOrders, interrupts: Interrupts
) -> bool:
    """Do this node's part of a run. Returns whether the other nodes may go on without it."""
    threading.Thread(target=_obey_the_head, args=(interrupts,), daemon=True).start()
    timeout_seconds = campaign.plan.protocol.resource_cap.idle_timeout_seconds
    watch = node.watch_idle()
    node.require_pins()
    if not (idle := watch.wait(timeout_seconds, interrupts.arrived))["idle"]:
        raise DeviceError(idle["obstacle"])
    with node.prepared_run(orders, idle) as run:
        replace(run, node=own_node()).execute(interrupts, Descendants())
        watch = node.watch_idle()
    is_clean = run.ended_cleanly() and not run.only_serves
    # Waiting for idle GPUs delays the news of a failure, so wait only if the label depends on it.
    needed = run.saw_unattributed_processes()
    after = watch.wait(timeout_seconds if needed else 0, lambda: False, confirm=needed)
    campaign.store.create(f"{run.folder}/{IDLE_AFTER}", after)
    return is_clean


def _obey_the_head(interrupts: Interrupts) -> None:
    """End the run when the head sends another line, or is gone."""
    said = os.read(0, 4096).decode().strip() or "The head of the run is gone."
    interrupts.reason = interrupts.reason or said
    interrupts.pass_on()


if __name__ == "__main__":
    main()
