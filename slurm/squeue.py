"""What is pending or running, from squeue."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .cli_calls import SlurmError, slurm


@dataclass(frozen=True)
class QueuedJob:
    """One row of squeue."""

    job_id: str  # 12_3 for a task of an array
    state: str
    reason: str
    name: str

    @property
    def array_id(self) -> str:
        return self.job_id.partition("_")[0]

    @property
    def held(self) -> bool:
        return self.reason == "JobHeldUser"

    @property
    def task(self) -> int:
        return int(self.job_id.partition("_")[2] or 0)


def queued_jobs(uids: Iterable[int]) -> list[QueuedJob]:
    """One query, with a row for each task."""
    users = ",".join(map(str, uids))
    options = ["--all", "--array", "--noheader", "--format=%i|%T|%r|%j", f"--user={users}"]
    rows = (line.split("|", 3) for line in slurm("squeue", *options).splitlines())
    return [QueuedJob(*r) for r in rows if len(r) == 4 and re.fullmatch(r"\d+(_\d+)?", r[0])]


def own_job_id() -> str | None:
    """The job that this process runs in, as squeue and sacct name it."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID', '0')}"
    return os.environ.get("SLURM_JOB_ID") or None


def seconds_left(job_id: str) -> int | None:
    """Until the job's time limit. None if there is none, or Slurm cannot be asked."""
    try:
        return parse_duration(slurm("squeue", "--noheader", "--format=%L", f"--jobs={job_id}"))
    except SlurmError:
        return None


def parse_duration(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip(), re.ASCII)
    if found is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
