"""Where a campaign cannot be in the queue all at once, a job of each array queues the next array.

Each array is a submission of its own, so `status` and `stop` find it like any other.
"""

import os
from collections.abc import Callable
from itertools import islice

from ..protocols import timing
from ..results.store import two_part
from ..results.store.campaign import Campaign
from ..results.store.files import numbered
from ..results.store.history import History
from ..results.store.records import ALLOCATIONS, SUBMISSIONS, Submission
from ..slurm.cli_calls import cluster_settings, default_cluster
from ..slurm.job_environment import environment_before_setup, own_placement, own_script
from ..slurm.job_nodes import own_node_choices
from ..slurm.request import Options, plan_request
from ..slurm.script import SUBMISSION_OPTION
from ..slurm.site import Site
from ..slurm.squeue import own_job_id
from ..slurm.trial import room_for_jobs
from .allocation.admission import budget_seconds, require_ownership
from .job_arrays import new_submission, submit_function, submit_script
from .nodes.session import AllocationEndsError
from .queue_state import at_work_on, later_claims
from .turns import open_turns

# Takes a submission's number, and gives the function that submitit is to call with each turn.
JobFor = Callable[[int], Callable[[int], None]]


def queue_next_array(campaign: Campaign, number: int, site: Site, job_for: JobFor | None) -> str:
    """Queue the array that follows submission `number`, from one of its jobs.

    Returns what prevented that, if anything. Jobs that race queue one array between them.
    `job_for` is None in a job of the sbatch script.
    """
    own: Submission | None = History(campaign).read(numbered(SUBMISSIONS, number))
    if not own or not own.get("chain"):
        return ""
    while True:
        next_number = campaign.store.next_number(SUBMISSIONS)
        if not (claims := _next_claims(campaign, number, own)):
            return ""
        request, changes = _next_request(campaign, own, site, in_script=job_for is None)
        if not (room := room_for_jobs(request, len(claims))):
            # Another job of this array may have just filled the room with the next one.
            full = "Your other jobs fill Slurm's submit limit."
            return "" if _is_followed(History(campaign), number) else full
        link = new_submission(campaign, next_number, own["executor"], claims[:room])
        link["cluster"], link["array_size"] = own["cluster"], own["array_size"]
        link["chain"], link["follows"] = own["chain"], number
        if two_part.begin(campaign.store, SUBMISSIONS, next_number, link):
            break
    own_array = (own_job_id() or "").partition("_")[0]
    script, *arguments = own_script()
    with environment_before_setup():
        if job_for:
            request = {"chdir": os.environ.get("PWD", "/")} | request
            jobs = submit_function(campaign, link, request, [own_array], site, job_for(next_number))
        else:
            words = [script, f"{SUBMISSION_OPTION}{next_number}", *arguments]
            jobs = submit_script(campaign, link, changes, own_array, words)
    two_part.finish(campaign.store, SUBMISSIONS, next_number, jobs)
    return jobs["error"]


def _next_claims(campaign: Campaign, number: int, own: Submission) -> list[int]:
    """The claims of the next array. Empty if the chain has ended, or another job has queued it."""
    history = History(campaign)
    first = history.read(numbered(SUBMISSIONS, own["chain"] or 0))
    if not first or history.stop or _is_followed(history, number):
        return []
    untaken = open_turns(campaign, later_claims(campaign, own, first))
    if not (claims := list(islice(untaken, own["array_size"]))):
        return []
    try:
        require_ownership(campaign, number)
    except AllocationEndsError:
        return []
    left_seconds = budget_seconds(campaign, campaign.store.next_number(ALLOCATIONS))
    return claims if left_seconds >= timing.run_seconds(campaign.plan.protocol.resource_cap) else []


def _is_followed(history: History, number: int) -> bool:
    """Whether another job has queued the next array, or is doing so."""
    for later in history.store.numbers(SUBMISSIONS):
        submission = history.read(numbered(SUBMISSIONS, later)) if later > number else None
        if submission and submission.get("follows") == number:
            jobs = history.read(two_part.second_part(SUBMISSIONS, later))
            if jobs is None:
                if at_work_on(History(history.campaign), later, submission):
                    return True
                # Its submitter may have finished since the first read.
                jobs = history.read(two_part.second_part(SUBMISSIONS, later))
            if jobs and jobs["job_ids"]:
                return True
    return False


def _next_request(
    campaign: Campaign, own: Submission, site: Site, in_script: bool
) -> tuple[Options, Options]:
    """The next array's request, and the part of it that the script's header may lack."""
    changes = own_placement() | own_node_choices() if in_script else {}
    if own["cluster"] and own["cluster"] != default_cluster():
        changes["clusters"] = own["cluster"]
    kills_step = not in_script and cluster_settings(own["cluster"]).kills_step_on_oom
    here = site.model_copy(update={"cluster": None})  # the site file may name another one by now
    return plan_request(campaign.plan, here, kills_step) | changes, changes
