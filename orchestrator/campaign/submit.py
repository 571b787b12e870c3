"""Submit the claims that are untaken and not queued. The submission is recorded first."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ...protocols import timing
from ...protocols.counts import counted
from ...protocols.durations import LEAST_MINUTES
from ...protocols.errors import InputError, Problem
from ...protocols.planning.plan import Plan
from ...results.store import two_part
from ...results.store.campaign import Campaign, campaign_folder, ensure_campaign
from ...results.store.history import History
from ...results.store.liveness import identify
from ...results.store.lookups import make_folder
from ...results.store.records import LOGS, SUBMISSIONS, SubmittedJobs
from ...slurm.cli_calls import cluster_settings, default_cluster
from ...slurm.dry_run import array_size_under, is_submit_limit, job_limit
from ...slurm.request import Options, plan_request, with_script_cluster
from ...slurm.sacct import save_accounting
from ...slurm.site import Site, load_site, site_path, with_default_cluster
from ..allocation.admission import budget_seconds
from ..inputs.held import record_launch
from ..job import job_function
from ..job_arrays import new_submission, submit_function
from ..placement import (
    LEAST_SLURM_MINUTES,
    Placement,
    with_time_limit,
)
from ..preflight import check_before_submitting, no_room_problem
from ..queue_state import Activity, cancel_jobs, current_activity
from ..turns import turns_to_submit


def start_campaign(
    plan: Plan, out: Path | None, placed: Placement, site_file: Path | None, rehearse: bool
) -> tuple[Campaign, list[int]]:
    """Check, make or join the campaign, and submit. Also returns the claims submitted."""
    site = load_site(site_file)
    if placed.executor == "slurm":
        site = with_default_cluster(with_script_cluster(plan, site))
    folder = campaign_folder(plan, site.campaigns_folder, out, rehearse)
    inputs = check_before_submitting(plan, site, folder, placed, rehearse)
    campaign = ensure_campaign(folder, plan, rehearse)
    record_launch(campaign, site, inputs)
    path = site_path(site_file)
    return campaign, _submit(campaign, placed, site, str(path) if path else None)


def _submit(campaign: Campaign, placed: Placement, site: Site, site_file: str | None) -> list[int]:
    request: Options = {}
    executor = placed.executor
    while True:
        number = campaign.store.next_number(SUBMISSIONS)
        activity = current_activity(campaign)
        if error := cancel_jobs(activity, activity.abandoned):
            cause = f"cannot say which claims are queued already ({error})."
            raise InputError(Problem("Slurm", cause, "try again where and when it answers."))
        claims = _submittable_claims(campaign, executor, site, activity)
        if not claims:
            return []
        submission = new_submission(campaign, number, executor, claims)
        if placed.minutes:
            affordable = int(budget_seconds(campaign) / 60 + 1e-9)
            submission["wall_minutes"] = min(placed.minutes, affordable)
        if placed.job:
            submission["inside_job"], submission["cluster"] = placed.job.job_id, placed.job.cluster
        if executor != "local":
            timed = with_time_limit(campaign.plan, submission.get("wall_minutes"))
            settings, queued = cluster_settings(site.cluster), len(activity.all_jobs)
            request = plan_request(timed, site, settings.kills_step_on_oom)
            size = site.max_array_size or settings.max_array_size
            stated = site.max_submitted_jobs - queued if site.max_submitted_jobs else None
            limit = job_limit(request, len(claims), settings.max_array_size, stated)
            if limit is not None:
                size, submission["chain"] = min(size, array_size_under(limit)), number
            if not size and queued:
                return []  # the campaign's own jobs leave no room
            if not size:
                raise InputError(no_room_problem(limit or 0))
            submission["cluster"], submission["array_size"] = site.cluster or settings.name, size
        if two_part.begin(campaign.store, SUBMISSIONS, number, submission):
            break  # else another submitter was faster, so look again
    make_folder(campaign.folder / LOGS)
    with suppress(OSError):  # the jobs' scripts and output may show the site's secrets
        (campaign.folder / LOGS).chmod(0o700)
    if executor == "local":
        _start_dispatcher(campaign, number, site_file, placed.job.prefix() if placed.job else [])
        return claims
    after = sorted({job.array_id for job in activity.all_jobs})
    job = job_function(str(campaign.folder), site_file, number)
    jobs = submit_function(campaign, submission, request, after, site, job)
    two_part.finish(campaign.store, SUBMISSIONS, number, jobs)
    if jobs["error"]:
        rest = f" Jobs {', '.join(jobs['job_ids'])} stay queued." if jobs["job_ids"] else ""
        fix = "run the same command again: it submits only what is missing."
        if is_submit_limit(jobs["error"]):
            fix = f"set max_submitted_jobs in the site file, and {fix}"
        raise InputError(Problem("sbatch", f"failed: {jobs['error']}{rest}", fix))
    return claims


def _submittable_claims(
    campaign: Campaign, executor: str, site: Site, activity: Activity
) -> list[int]:
    claims = turns_to_submit(campaign, activity)
    if not claims or activity.processes or activity.will_queue_more:
        return []
    # Only Slurm can make a submission wait for earlier jobs, and only for those of its own cluster.
    if clusters := {job.cluster for job in activity.all_jobs}:
        default = default_cluster()
        if executor == "local" or {c or default for c in clusters} != {site.cluster or default}:
            return []
    if stop := History(campaign).stop:
        fix = f"when the cause is gone: rlvram stop {campaign.folder} --lift --reason TEXT"
        raise InputError(Problem(str(campaign.folder), f"is stopped: {stop['reason']}", fix))
    save_accounting(History(campaign))  # or a job with no end record is charged in full
    cap = campaign.plan.protocol.resource_cap
    if campaign.plan.one_allocation:
        return _one_turn(campaign, executor, activity)
    affordable = int(budget_seconds(campaign) // timing.run_seconds(cap))
    if affordable < 1 and not activity.jobs:
        cause = f"is spent, with {counted(len(claims), 'claim')} untaken."
        fix = "put their configurations in a new protocol."
        raise InputError(Problem("resource_cap.maximum_reserved_gpu_hours", cause, fix))
    return claims[: max(0, affordable)]


def _one_turn(campaign: Campaign, executor: str, activity: Activity) -> list[int]:
    """The one job of a search in one allocation, unless it has one already."""
    if any(job.state != "COMPLETING" for job in activity.all_jobs):
        return []
    least_minutes = LEAST_MINUTES if executor == "local" else LEAST_SLURM_MINUTES
    if budget_seconds(campaign) + 1e-6 < least_minutes * 60:
        hours = campaign.plan.protocol.resource_cap.maximum_reserved_gpu_hours
        cause = f"has spent its {hours:.4g} GPU-hours before it could finish."
        fix = "a higher --max-gpu-hours or maximum_reserved_gpu_hours starts a new search."
        raise InputError(Problem(f"The search in {campaign.folder}", cause, fix))
    return [0]


def _start_dispatcher(
    campaign: Campaign, number: int, site_file: str | None, prefix: list[str]
) -> None:
    module = [*prefix, sys.executable, "-m", "rlvram.orchestrator.campaign.local_scheduler"]
    logs = campaign.folder / LOGS
    # The dispatcher waits until this pipe closes, and then exits unless it has been recorded.
    gate, opener = os.pipe()
    with os.fdopen(opener), os.fdopen(gate), (logs / f"dispatcher-{number}.log").open("ab") as log:
        process = subprocess.Popen(
            [*module, str(campaign.folder), str(number), site_file or ""],
            stdin=gate,
            stdout=log,
            stderr=log,
            cwd=logs,  # the user's folder may hold modules that shadow ours
            start_new_session=True,  # it outlives the terminal
        )
        jobs = SubmittedJobs(
            job_ids=[], dispatcher=identify(process.pid), error="", submitted_at={}
        )
        two_part.finish(campaign.store, SUBMISSIONS, number, jobs)
