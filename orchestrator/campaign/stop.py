"""Stop a campaign, or lift its stop, and record why."""

import os
import signal
from contextlib import suppress

from ...protocols.errors import InputError, Problem
from ...results.store.campaign import Campaign
from ...results.store.history import History, job_key, job_key_of, record_stop
from ...results.store.liveness import is_alive
from ...results.store.records import ProcessId, finish_order
from ..queue_state import cancel_jobs, current_activity


def stop_campaign(campaign: Campaign, reason: str, end_runs: bool) -> list[str]:
    """Let no further claim be taken. Returns notes on what could not be cancelled."""
    record_stop(campaign, "stop", _required(reason), ends_runs=end_runs)
    activity, notes = current_activity(campaign), []
    only = [] if end_runs else ["--state=PENDING"]
    if error := cancel_jobs(activity, activity.all_jobs + activity.abandoned, *only):
        notes.append(f"Queued jobs were not cancelled ({error}). They will take no claim.")
    if end_runs:
        cancelled = {job_key(j.job_id, n) for n, jobs in activity.jobs.items() for j in jobs}
        history = History(campaign)
        for allocation in history.open_allocations().values():
            process = allocation["process"]
            if job_key_of(allocation) not in cancelled:
                _signal_process(process, signal.SIGTERM)
                jobs = history.submitted_jobs.get(allocation["submission"] or 0)
                srun = jobs["dispatcher"] if jobs else None
                if is_alive(process) is None and srun and is_alive(srun):
                    _signal_process(srun, signal.SIGUSR2)
                elif is_alive(process) is None:
                    notes.append(f"Claim {allocation['claim']} may go on, on {process['host']}.")
    return notes


def lift_stop(campaign: Campaign, reason: str) -> None:
    if History(campaign).stop is None:
        raise InputError(Problem(str(campaign.folder), "is not stopped.", "leave out --lift."))
    record_stop(campaign, "lift", _required(reason))


def signal_dispatchers(campaign: Campaign, number: signal.Signals) -> None:
    """Ask the local schedulers to start no more runs (SIGUSR1), or to end theirs (SIGTERM)."""
    history = History(campaign)
    for submission, jobs in history.submitted_jobs.items():
        found = history.submissions.get(submission)
        if not jobs["dispatcher"]:
            continue
        if not (found and found.get("inside_job")):
            _signal_process(jobs["dispatcher"], number)
        elif number == signal.SIGTERM:  # that one may be srun, which would kill its step at once
            _signal_process(jobs["dispatcher"], signal.SIGUSR2)
        else:  # and which passes any other signal on to the run too
            with suppress(OSError):
                (campaign.folder / finish_order(submission)).touch()


def _signal_process(process: ProcessId, number: signal.Signals) -> None:
    if is_alive(process):
        with suppress(ProcessLookupError):
            os.kill(process["pid"], number)


def _required(reason: str) -> str:
    if not reason.strip():
        raise InputError(Problem("--reason", "is empty.", "say why, for the record."))
    return reason.strip()
