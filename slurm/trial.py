"""Ask sbatch what it would do with a request. Submits nothing."""

import re
from bisect import bisect_left

from .cli_calls import SlurmError, slurm
from .job_environment import submission_environment
from .request import Options, header_lines

# As in QOSMaxSubmitJobPerUserLimit, AssocGrpSubmitJobsLimit and MaxSubmitJobsPerAccount.
_SUBMIT_LIMIT = re.compile("(Max|Grp)SubmitJob")


def refusal(request: Options) -> str:
    """Why sbatch would refuse the request; empty if it would not."""
    script = "\n".join(["#!/bin/bash", *header_lines(request), "true", ""])
    try:
        with submission_environment(request):
            slurm("sbatch", "--test-only", script=script)
    except SlurmError as error:
        return str(error)
    return ""


def is_submit_limit(refusal: str) -> bool:
    """Whether Slurm refused because the user has too many jobs in the queue."""
    return bool(_SUBMIT_LIMIT.search(refusal))


def room_for_jobs(request: Options, wanted: int) -> int:
    """How many of the tasks that are wanted in one array the submit limit allows now."""

    def too_many(tasks: int) -> bool:
        return is_submit_limit(refusal(request | {"array": f"0-{tasks - 1}"}))

    if wanted < 1 or not too_many(wanted):
        return max(0, wanted)
    return bisect_left(range(1, wanted), True, key=too_many)


def job_limit(request: Options, jobs: int, max_array_size: int, stated: int | None) -> int | None:
    """How many jobs may be in the queue, if that is fewer than `jobs`.

    `stated` is the site file's limit. `max_array_size` must be Slurm's own, as trying a smaller
    array might not reach Slurm's limit.
    """
    allowed = jobs if stated is None else max(0, min(jobs, stated))
    tried = min(allowed, max_array_size)
    if (room := room_for_jobs(request, tried)) < tried:
        return room
    return allowed if allowed < jobs else None


def array_size_under(limit: int) -> int:
    """The size of a chain's arrays. Each queues the next when it starts, so two must fit."""
    return limit // 2
