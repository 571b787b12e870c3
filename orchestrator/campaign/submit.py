"""Submit the claims that are untaken and not queued. The intent goes on record first."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from submitit.core.utils import FailedJobError, FailedSubmissionError

from ...protocols import timing
from ...protocols.designs import DESIGNS, SlotRecord
from ...protocols.errors import InputError, Problem
from ...protocols.planning.plan import Plan
from ...results.audit.slots import list_slots
from ...results.store import two_part
from ...results.store.campaign import Campaign, ensure_campaign
from ...results.store.history import History
from ...results.store.liveness import identify
from ...results.store.records import LOGS, SUBMISSIONS, Submission, SubmittedJobs
from ...slurm.cli_calls import SlurmError, max_array_size, slurm
from ...slurm.request import allocation_request
from ...slurm.sacct import save_accounting
from ...slurm.site import Site, load_site, site_path
from ...slurm.squeue import queued_jobs
from ...slurm.submitit_executors import guarded_submission, slurm_executor, submission_environment
from ..allocation.deadlines import budget_seconds
from ..job import run_job
from ..preflight import campaign_folder, check_before_submitting
from ..queue_state import Activity, current_activity
from .status import StatusReader


def start_campaign(
    plan: Plan, out: Path | None, executor: str, site_file: Path | None, rehearse: bool
) -> tuple[Campaign, list[int]]:
    """Check, make or join the campaign, and submit. Also returns the claims submitted."""
    site = load_site(site_file)
    folder = campaign_folder(plan, site, out, rehearse)
    check_before_submitting(plan, site, folder, executor, rehearse)
    campaign = ensure_campaign(folder, plan, rehearse)
    path = site_path(site_file)
    return campaign, _submit(campaign, executor, site, str(path) if path else None)


def _submit(campaign: Campaign, executor: str, site: Site, site_file: str | None) -> list[int]:
    while True:
        number = campaign.store.next_number(SUBMISSIONS)
        activity = _reconciled_activity(campaign)
        claims = _submittable_claims(campaign, executor, activity)
        if not claims:
            return []
        submission = Submission(
            executor=executor,
            job_name=f"rlvram-{campaign.plan.name[:40]}-{campaign.header['campaign_id'][:8]}-{number}",
            first_job_id=None,
            claims=claims,
            uid=os.getuid(),
            submitter=identify(),
            created_at=time.time(),
        )
        if two_part.begin(campaign.store, SUBMISSIONS, number, submission):
            break  # else another submitter was faster, so look again
    (campaign.folder / LOGS).mkdir(exist_ok=True)
    if executor == "local":
        _start_dispatcher(campaign, number, site_file)
        return claims
    after = sorted({job.array_id for job in activity.all_jobs})
    folder = str(campaign.folder)
    job = partial(run_job, folder=folder, site_file=site_file, submission=number, on_slurm=True)
    jobs = _submit_arrays(campaign, submission, site, job, after)
    two_part.finish(campaign.store, SUBMISSIONS, number, jobs)
    if jobs["error"]:
        queued = f" Jobs {', '.join(jobs['job_ids'])} stay queued." if jobs["job_ids"] else ""
        fix = "run the same command again: it submits only what is missing."
        raise InputError(Problem("sbatch", f"failed: {jobs['error']}{queued}", fix))
    return claims


def _reconciled_activity(campaign: Campaign) -> Activity:
    activity = current_activity(campaign)
    try:
        if activity.error:
            raise SlurmError(activity.error)
        if activity.abandoned:
            slurm("scancel", *{job.array_id for job in activity.abandoned})
    except SlurmError as error:
        cause = f"cannot say which claims are queued already ({error})."
        raise InputError(Problem("Slurm", cause, "try again where and when it answers.")) from None
    return activity


def _submittable_claims(campaign: Campaign, executor: str, activity: Activity) -> list[int]:
    history, plan = History(campaign), campaign.plan
    taken = history.spent_claims() | history.claims.keys()
    records = [
        SlotRecord(s.claim, s.configuration_id, s.seed, s.claim in taken, s.state, s.peak_mib)
        for s in list_slots(history, StatusReader(campaign).result)
    ]
    wanted = dict.fromkeys(s.claim for s in DESIGNS[plan.protocol.design].next_slots(records))
    claims = [index for index in wanted if index not in activity.queued_claims]
    # Only Slurm can make one submission wait for another.
    if not claims or activity.processes or (activity.jobs and executor == "local"):
        return []
    if stop := history.stop:
        fix = f"when the cause is gone: rlvram stop {campaign.folder} --lift --reason TEXT"
        raise InputError(Problem(str(campaign.folder), f"is stopped: {stop['reason']}", fix))
    save_accounting(History(campaign))  # or a job with no end record is charged in full
    cap = plan.protocol.resource_cap
    affordable = int(budget_seconds(campaign) // timing.run_seconds(cap))
    if affordable < 1 and not activity.jobs:
        cause = f"is spent, with {len(claims)} claims untaken."
        fix = "put their configurations in a new protocol."
        raise InputError(Problem("resource_cap.maximum_reserved_gpu_hours", cause, fix))
    return claims[: max(0, affordable)]


def _start_dispatcher(campaign: Campaign, number: int, site_file: str | None) -> None:
    module = [sys.executable, "-m", "rlvram.orchestrator.campaign.local_scheduler"]
    logs = campaign.folder / LOGS
    gate, opener = os.pipe()  # it waits for this to close, and leaves unless it is on record then
    with os.fdopen(opener), os.fdopen(gate), (logs / f"dispatcher-{number}.log").open("ab") as log:
        process = subprocess.Popen(
            [*module, str(campaign.folder), str(number), site_file or ""],
            stdin=gate,
            stdout=log,
            stderr=log,
            cwd=logs,  # the user's folder may hold modules that shadow ours
            start_new_session=True,  # it outlives the terminal
        )
        jobs = SubmittedJobs(job_ids=[], dispatcher=identify(process.pid), error="")
        two_part.finish(campaign.store, SUBMISSIONS, number, jobs)


def _submit_arrays(
    campaign: Campaign, submission: Submission, site: Site, job: "partial[None]", after: list[str]
) -> SubmittedJobs:
    protocol, claims = campaign.plan.protocol, submission["claims"]
    logs = campaign.folder / LOGS
    size = site.max_array_size or max_array_size()
    job_ids: list[str] = []
    for first in range(0, len(claims), size):
        name = f"{submission['job_name']}.{first}"
        # Held until submitit has put each task's file in place, which follows sbatch.
        request = allocation_request(protocol, site) | {"hold": True}
        if waits_for := job_ids[-1:] or after:
            conditions = [request.get("dependency"), f"afterany:{':'.join(waits_for)}"]
            request["dependency"] = ",".join(str(c) for c in conditions if c)
        at_once = protocol.resource_cap.max_concurrent_allocations
        try:
            with submission_environment(request), guarded_submission(logs, site):
                executor = slurm_executor(logs, site, request, name, at_once)
                tasks = executor.map_array(job, claims[first : first + size])
            array_id = str(tasks[0].job_id).partition("_")[0]
            slurm("scontrol", "release", array_id)
        except (FailedJobError, FailedSubmissionError, SlurmError, OSError) as error:
            _cancel_by_name(name)  # sbatch can fail after Slurm has accepted the job
            cause = error.__cause__  # submitit wraps our time limit in an error of its own
            said = " ".join(str(cause if isinstance(cause, SlurmError) else error).split())
            return SubmittedJobs(job_ids=job_ids, dispatcher=None, error=said or str(cause))
        except KeyboardInterrupt:
            _cancel_by_name(name)
            raise
        job_ids.append(array_id)
    return SubmittedJobs(job_ids=job_ids, dispatcher=None, error="")


def _cancel_by_name(name: str) -> None:
    with suppress(SlurmError):  # if this fails too, the next submitter finds them abandoned
        if held := {j.array_id for j in queued_jobs([os.getuid()]) if j.name == name and j.held}:
            slurm("scancel", *held)
