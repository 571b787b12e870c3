"""One allocation: record its start, do its claim or its search, and record its end."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from ...launch.supervisor.client import catch_interrupts
from ...launch.trainer import NodePlace
from ...monitors.devices.base import DeviceError
from ...protocols.errors import InputError
from ...protocols.vocabulary import Reason
from ...results.store import records, two_part
from ...results.store.campaign import Campaign
from ...results.store.files import disk_reserve
from ...results.store.history import History
from ...results.store.liveness import age_seconds, identify
from ...slurm.job_environment import own_cluster
from ...slurm.site import Site
from ..nodes.peers import Peers
from ..nodes.run import Run
from ..nodes.session import AllocationEndsError, NodeSession, open_node_session
from ..run_context import RunOrders
from .admission import require_ownership
from .deadline import Deadline, submitted_cap, wall_ends
from .search_loop import run_search
from .steps import AllocationSteps

# If an allocation ends for one of these reasons, nothing went wrong in it.
HARMLESS = (
    *(Reason.COMPLETED, Reason.ALREADY_TAKEN, Reason.OTHER_SUBMISSION),
    *(Reason.STOPPED, Reason.NOT_NEEDED),
)


def run_allocation(
    campaign: Campaign,
    site: Site,
    submission: int | None,
    job_id: str | None,
    say: Callable[[str], object],
    index: int,
) -> records.AllocationEnd:
    """Record an allocation, run claim `index` in it, and record its end.

    A search takes whichever claims it chooses, of which `index` should be the first.
    This changes how the process treats signals and orphans, so give it a process of its own.
    """
    with catch_interrupts() as interrupts, ExitStack() as stack:
        started = time.monotonic() - age_seconds()
        peers = node = None
        try:
            peers = Peers(campaign, site) if campaign.plan.protocol.allocation_nodes > 1 else None
            place = peers.places[0] if peers else NodePlace()
            node, unusable = stack.enter_context(open_node_session(campaign, site, place)), ""
        except (DeviceError, OSError, AllocationEndsError) as error:
            unusable = str(error)
        process = identify()
        own = records.Allocation(
            claim=index,
            submission=submission,
            job_id=job_id,
            cluster=own_cluster() if job_id else None,
            process=process,
            gpu_uuids=node.gpu_uuids if node else [],
            started_at=time.time() - age_seconds(),
            started_monotonic=started,
        )
        cap = submitted_cap(campaign, submission)
        if campaign.sealed_plan.one_allocation:
            own["wall_seconds"] = round(wall_ends(cap, started) - started, 3)
        store, folder = campaign.store, records.ALLOCATIONS
        number = store.take_number(folder, lambda n: two_part.begin(store, folder, n, own))
        deadline = Deadline(campaign, number, cap, started)
        steps = AllocationSteps(campaign, site, number, own, deadline, peers, interrupts, say)
        with disk_reserve(campaign.folder):
            reason, detail = _work(steps, node, f"{process['host']}: {unusable}")
        end = _end_record(steps, reason, detail)
        two_part.finish(store, folder, number, end)
        return end


def _work(steps: AllocationSteps, node: NodeSession | None, why_unusable: str) -> tuple[str, str]:
    """Do the allocation's runs. Returns why it ended, with the detail."""
    campaign = steps.campaign
    try:
        steps.require_claim_open()
        if steps.wanted in History(campaign).spent_claims():
            return Reason.ALREADY_TAKEN, "The claim has run; its folder is missing."
        require_ownership(campaign, steps.own["submission"])
        if node is None:
            return Reason.WRONG_NODE, why_unusable
        if campaign.sealed_plan.design.is_adaptive:
            run_search(steps, node)
        else:
            _run_claim(steps, node)
    except AllocationEndsError as ending:
        return ending.reason, ending.detail
    except InputError as error:
        cause = " ".join(map(str, error.problems))
        steps.stop_campaign(cause)
        return Reason.CONFIGURATION, cause
    except OSError as error:
        return Reason.DISK, f"{error}."
    finally:
        steps.release_gpus()
    return Reason.COMPLETED, ""


def _run_claim(steps: AllocationSteps, node: NodeSession) -> None:
    idle, devices = steps.check_readiness(node)
    steps.deadline.require_time_for_a_whole_run()
    steps.take(steps.wanted, devices)
    for position in range(steps.campaign.sealed_plan.protocol.runs_per_claim):
        if position:
            idle = steps.check_within_claim(node, idle)
            steps.deadline.require_time_for_a_whole_run()
        idle = steps.do_run(node, RunOrders(steps.wanted, position), idle, partial(_judge, steps))


def _judge(steps: AllocationSteps, run: Run, result: records.RunResult) -> None:
    """Stop the campaign if its other runs would fail as this one did."""
    from .earlier_runs import repeated_failure, set_up_failure  # they load numpy

    cause = set_up_failure(steps.campaign, run, result)
    if cause := cause or repeated_failure(steps.campaign, run.folder, result):
        steps.stop_campaign(cause)


def _end_record(steps: AllocationSteps, reason: str, detail: str) -> records.AllocationEnd:
    plan = steps.campaign.sealed_plan
    names = [
        f"{records.node_folder(records.run_folder(index, position), rank)}/{kind}"
        for index in steps.taken
        for position in range(plan.protocol.runs_per_claim)
        for rank in range(plan.protocol.allocation_nodes)
        for kind in (records.LAUNCH, records.EXIT, records.IDLE_AFTER, records.RESULT)
    ]
    end = records.AllocationEnd(
        took_claim=bool(steps.taken),
        records=[name for name in names if steps.campaign.store.exists(name)],
        reason=reason,
        detail=detail,
        seconds=steps.elapsed_seconds(),
    )
    if plan.design.is_adaptive:
        end["claims"], end["last_wanted"] = steps.taken, steps.wanted
        end["time_note"] = steps.time_note
    return end
