"""What is pending or running, from squeue."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from .cli_calls import SlurmError, slurm
from .job_environment import number_in, own_cluster

_SEPARATOR = "\x1f"  # names and paths may hold anything printable
_FORMAT = _SEPARATOR.join(["%i", "%V", "%T", "%r", "%j", "%o"])


@dataclass(frozen=True)
class QueuedJob:
    """One row of squeue."""

    job_id: str  # 12_3 for a task of an array
    state: str
    reason: str
    name: str
    command: str  # the script's path
    submitted_at: int
    cluster: str | None

    @property
    def array_id(self) -> str:
        return self.job_id.partition("_")[0]

    @property
    def held(self) -> bool:
        return self.reason == "JobHeldUser"

    @property
    def task(self) -> int:
        return int(self.job_id.partition("_")[2] or 0)


def queued_jobs(uids: Iterable[int], cluster: str | None) -> list[QueuedJob]:
    """The pending and running jobs of these users, with a row for each task of an array."""
    users = ",".join(map(str, uids))
    options = ["--all", "--array", "--noheader", f"--format={_FORMAT}", f"--user={users}"]
    jobs = []
    for line in slurm("squeue", *options, cluster=cluster).split("\n"):
        cells = line.split(_SEPARATOR, 5)
        if len(cells) == 6 and re.fullmatch(r"\d+(_\d+)?", cells[0]) and cells[1].isdecimal():
            job_id, submitted, state, reason, name, command = cells
            jobs.append(QueuedJob(job_id, state, reason, name, command, int(submitted), cluster))
    return jobs


def cancel_arrays(jobs: Iterable[QueuedJob], *options: str) -> None:
    """Cancel the jobs' arrays, newest first, so that none starts because an earlier one is gone."""
    arrays: dict[str | None, dict[str, None]] = {}
    for job in sorted(jobs, key=lambda j: (j.submitted_at, int(j.array_id)), reverse=True):
        arrays.setdefault(job.cluster, {})[job.array_id] = None
    for cluster, array_ids in arrays.items():
        slurm("scancel", *options, *array_ids, cluster=cluster)


def own_job_id() -> str | None:
    """The job that this process runs in, as squeue and sacct name it."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID', '0')}"
    return os.environ.get("SLURM_JOB_ID") or None


@cache  # so that an allocation asks once
def job_times(job_id: str) -> tuple[int | None, float | None]:
    """When a job was submitted, and when it must end by the monotonic clock. None if unknown."""
    options = ["--noheader", "--format=%V|%L", f"--jobs={job_id}"]
    with suppress(SlurmError):
        listing = slurm("squeue", *options, cluster=own_cluster())
        if found := re.search(r"(?m)^(\d+)\|(.*)", listing):
            left = parse_duration(found[2])
            return int(found[1]), None if left is None else time.monotonic() + left
    if ends_at := number_in("SLURM_JOB_END_TIME"):  # as it was at the job's start
        return None, time.monotonic() + ends_at - time.time()
    return None, None


def parse_duration(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip(), re.ASCII)
    if found is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
