"""What jobs cost, from sacct."""

import re
import time
from contextlib import suppress

from ..results.store.history import (
    CLOCK_SKEW_SECONDS,
    UNFINISHED_JOB_STATES,
    History,
    job_key,
    job_key_of,
)
from ..results.store.records import ACCOUNTING, Allocation, JobAccount
from .cli_calls import SlurmError, slurm

_OPTIONS = ("--allocations", "--duplicates", "--noheader", "--parsable2")
_FIELDS = "JobID,State,Submit,Start,ElapsedRaw,AllocTRES"
_POLL_SECONDS = 0.5
_SUBMITTING_SECONDS = 600  # from a submission's record to its last array


def save_accounting(history: History, patience_seconds: float = 0) -> None:
    """Save what sacct has to add, where it answers and the folder is writable."""
    arrays: dict[str | None, set[str]] = {}
    for allocation in _billed(history):
        array_id = (allocation["job_id"] or "").partition("_")[0]
        arrays.setdefault(history.cluster_of(allocation), set()).add(array_id)
    for number, jobs in history.submitted_jobs.items():
        if jobs["job_ids"] and (submission := history.submissions.get(number)):
            arrays.setdefault(submission.get("cluster"), set()).update(jobs["job_ids"])
    if not arrays:
        return
    ran = set(map(job_key_of, _billed(history)))
    known, deadline = history.accounts_by_key, time.monotonic() + patience_seconds
    while True:
        found: dict[str, JobAccount] = {}
        for cluster, array_ids in arrays.items():
            try:
                found |= _started_jobs(history, cluster, array_ids)
            except SlurmError:
                deadline = 0  # waiting helps only where sacct is late
        states = {key: account["state"] for key, account in (known | found).items()}
        settled = ran <= states.keys() and not UNFINISHED_JOB_STATES & set(states.values())
        if settled or time.monotonic() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
    news = [
        account
        for key, account in found.items()
        if key not in known or known[key]["state"] in UNFINISHED_JOB_STATES - {account["state"]}
    ]
    if news:
        with suppress(OSError):
            history.store.append(ACCOUNTING, {"saved_at": time.time(), "jobs": news})


def _billed(history: History) -> list[Allocation]:
    """The allocations that were Slurm jobs of their own, and not part of a job of the user's."""
    inside = {number for number, each in history.submissions.items() if each.get("inside_job")}
    allocations = history.allocations.values()
    return [each for each in allocations if each["job_id"] and each["submission"] not in inside]


def _started_jobs(history: History, cluster: str | None, arrays: set[str]) -> dict[str, JobAccount]:
    """Our jobs with these ids, by `job_key`. Slurm reuses ids, so some rows may be others'."""
    options = [*_OPTIONS, f"--format={_FIELDS}", f"--jobs={','.join(sorted(arrays))}"]
    if all(a["submission"] for a in history.allocations.values() if a["job_id"]):
        options.append(f"--uid={','.join({str(s['uid']) for s in history.submissions.values()})}")
    rows = [r for r in parse_sacct(slurm("sacct", *options, cluster=cluster)) if r["started_at"]]
    rows.sort(key=lambda row: row["started_at"] or 0)
    ours = _arrays_that_ran(history, cluster, rows) | _arrays_on_record(history, cluster, rows)
    rows = [row for row in rows if _array_of(row) in ours]
    for row in rows:
        row["submission"] = ours[_array_of(row)]
    # sacct can list an array's last task under the array's bare id. Give it back its number.
    listed = {job_key(row["job_id"], row["submission"]) for row in rows}
    unlisted = set(map(job_key_of, _billed(history))) - listed
    for row in rows:
        prefix = job_key(f"{row['job_id']}_", row["submission"])
        if len(tasks := [key for key in unlisted if key.startswith(prefix)]) == 1:
            row["job_id"] += f"_{tasks[0].removeprefix(prefix)}"
    jobs: dict[str, JobAccount] = {}
    for row in rows:
        first = jobs.setdefault(job_key(row["job_id"], row["submission"]), row)
        if first is not row:  # an administrator requeued it, and each start is billed
            seconds = (first["elapsed_seconds"] or 0) + (row["elapsed_seconds"] or 0)
            first["state"], first["elapsed_seconds"] = row["state"], seconds
    return jobs


_Array = tuple[str, float | None]  # its id and the time that Slurm took it, which its tasks share


def _array_of(row: JobAccount) -> _Array:
    return row["job_id"].partition("_")[0], row["submitted_at"]


def _arrays_on_record(
    history: History, cluster: str | None, rows: list[JobAccount]
) -> dict[_Array, int | None]:
    """The submission of each array whose id a submission's record holds."""
    arrays: dict[_Array, int | None] = {}
    for number, submission in history.submissions.items():
        if submission.get("cluster") != cluster:
            continue
        if submission["first_job_id"] and submission.get("submitted_at"):
            arrays[submission["first_job_id"], submission["submitted_at"]] = number
        jobs = history.submitted_jobs.get(number)
        for array_id in jobs["job_ids"] if jobs else ():
            if jobs and (submitted_at := jobs.get("submitted_at", {}).get(array_id)):
                arrays[array_id, submitted_at] = number
                continue
            # With no time on record, it is the first with that id to follow the submission.
            since = submission["created_at"] - CLOCK_SKEW_SECONDS
            times = [at or 0 for found, at in map(_array_of, rows) if found == array_id]
            if soon := [at for at in times if since <= at < since + _SUBMITTING_SECONDS]:
                arrays[array_id, min(soon)] = number
    return arrays


def _arrays_that_ran(
    history: History, cluster: str | None, rows: list[JobAccount]
) -> dict[_Array, int | None]:
    """The submission of each array with a task that was running when one of our allocations began.

    This finds requeued jobs too, which Slurm gives a new time, and those that nobody recorded.
    """
    by_id: dict[str | None, list[JobAccount]] = {}
    for row in rows:
        by_id.setdefault(row["job_id"], []).append(row)
    arrays: dict[_Array, int | None] = {}
    for allocation in _billed(history):
        if history.cluster_of(allocation) == cluster and allocation["job_id"] in by_id:
            began = allocation["started_at"]
            nearest = min(by_id[allocation["job_id"]], key=lambda r: _seconds_outside(r, began))
            if _seconds_outside(nearest, began) <= CLOCK_SKEW_SECONDS:
                arrays[_array_of(nearest)] = allocation["submission"]
    return arrays


def _seconds_outside(row: JobAccount, moment: float) -> float:
    start = row["started_at"] or 0
    return max(0, start - moment, moment - start - (row["elapsed_seconds"] or 0))


def parse_sacct(text: str) -> list[JobAccount]:
    """Read sacct's rows, except those for tasks that never started, such as `14_[0-8%1]`."""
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
