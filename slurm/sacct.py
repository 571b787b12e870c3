"""What jobs cost, from sacct."""

import re
import time
from collections.abc import Collection
from contextlib import suppress

from ..results.store.history import UNFINISHED_JOB_STATES, History
from ..results.store.records import ACCOUNTING, JobAccount
from .cli_calls import SlurmError, slurm

_OPTIONS = ("--allocations", "--duplicates", "--noheader", "--parsable2")
_FIELDS = "JobID,State,Submit,Start,ElapsedRaw,AllocTRES"
_POLL_SECONDS = 0.5
_DAY_SECONDS = 86400


def save_accounting(history: History, patience_seconds: float = 0) -> None:
    """Save what sacct has to add, where it answers and the folder is writable."""
    ran = {job_id for a in history.allocations.values() if (job_id := a["job_id"])}
    arrays = {job_id.partition("_")[0] for job_id in ran}
    arrays.update(job_id for jobs in history.submitted_jobs.values() for job_id in jobs["job_ids"])
    if not arrays:
        return
    known, deadline = history.accounts, time.monotonic() + patience_seconds
    with suppress(SlurmError, OSError):
        while True:
            found = _started_jobs(arrays, history)
            states = {job_id: account["state"] for job_id, account in (known | found).items()}
            settled = ran <= states.keys() and not UNFINISHED_JOB_STATES & set(states.values())
            if settled or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        news = [
            account
            for job_id, account in found.items()
            if job_id not in known
            or known[job_id]["state"] in UNFINISHED_JOB_STATES - {account["state"]}
        ]
        if news:
            history.store.append(ACCOUNTING, {"saved_at": time.time(), "jobs": news})


def _started_jobs(arrays: Collection[str], history: History) -> dict[str, JobAccount]:
    # Another cluster, or this one years later, has other jobs under the same ids.
    times = [submission["created_at"] for submission in history.submissions.values()]
    times += [allocation["started_at"] for allocation in history.allocations.values()]
    earliest, latest = min(times) - _DAY_SECONDS, max(times) + 30 * _DAY_SECONDS
    rows = slurm("sacct", *_OPTIONS, f"--format={_FIELDS}", f"--jobs={','.join(sorted(arrays))}")
    jobs: dict[str, JobAccount] = {}
    for account in sorted(parse_sacct(rows), key=lambda a: a["started_at"] or 0):
        if earliest < (account["started_at"] or 0) < latest:
            first = jobs.setdefault(account["job_id"], account)
            if first is not account:  # an administrator requeued it, and each start is billed
                seconds = (first["elapsed_seconds"] or 0) + (account["elapsed_seconds"] or 0)
                first["state"], first["elapsed_seconds"] = account["state"], seconds
    return jobs


def parse_sacct(text: str) -> list[JobAccount]:
    """Rows such as `14_[0-8%1]`, for tasks that never started, cost nothing and are left out."""
    accounts = []
    for line in text.splitlines():
        cells = line.split("|")
        if len(cells) != 6 or not re.fullmatch(r"\d+(_\d+)?", cells[0], re.ASCII):
            continue
        job_id, state, submitted, started, elapsed, resources = cells
        gpus = re.search(r"(?:^|,)gres/gpu=(\d{1,6})(?:,|$)", resources, re.ASCII)
        accounts.append(
            JobAccount(
                job_id=job_id,
                state=state.partition(" ")[0].rstrip("+"),  # CANCELLED by 0
                gpus=int(gpus[1]) if gpus else None,
                submitted_at=_integer(submitted),
                # A job cancelled in the queue may show its end as its start.
                started_at=_integer(started) if resources or _integer(elapsed) else None,
                elapsed_seconds=_integer(elapsed),
            )
        )
    return accounts


def _integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\d{1,15}", text, re.ASCII) else None
