"""The local executor's scheduler: a detached process, which the records call the dispatcher.

submitit's local executor starts every job at once, so this one holds the concurrency cap. It
also waits for GPUs that another campaign has, outside any allocation's time limit.
In a job of the user's, such as that of salloc, it runs on the job's first node.
SIGUSR1 lets the running claims finish and starts no more; SIGTERM or SIGUSR2 ends them.
"""

import os
import signal
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from types import FrameType

import submitit

from ...launch.supervisor.descendants import Descendants
from ...monitors.devices.base import Device, open_source
from ...monitors.devices.host import available_mib
from ...protocols.timing import CLEANUP_RESERVE_SECONDS
from ...results.store.campaign import Campaign, open_campaign
from ...results.store.history import History
from ...results.store.liveness import is_alive
from ...results.store.records import LOGS, claim_record, finish_order
from ...slurm.site import load_site
from ...slurm.submitit_executors import local_executor
from ..allocation.admission import lock_gpus
from ..job import run_job
from ..node_checks import source_spec
from ..placement import with_time_limit
from ..turns import wanted_claim

_POLL_SECONDS = 0.05


def gpu_shares(campaign: Campaign) -> list[list[Device]]:
    """The GPUs of each allocation that can run at the same time."""
    protocol = campaign.plan.protocol
    most, size = campaign.plan.most_at_once, protocol.gpus_per_node
    if campaign.rehearsal:
        return [[] for _ in range(most)]
    if protocol.device == "host":
        room = max(1, int(available_mib() // protocol.device_capacity_mib))
        return [[] for _ in range(min(most, room))]
    gpus = open_source(source_spec(protocol)).devices()
    return [gpus[n * size : (n + 1) * size] for n in range(min(most, len(gpus) // size))]


class LocalScheduler:
    """Starts each claim of one submission when a share of the machine's GPUs is free."""

    def __init__(self, campaign: Campaign, submission: int, site_file: str | None) -> None:
        self._campaign, self._submission, self._site_file = campaign, submission, site_file
        self._site = load_site(site_file)
        self._record = History(campaign).submissions[submission]
        self._waiting = deque(self._record["claims"])
        self._free = gpu_shares(campaign)
        self._running: dict[int, tuple[submitit.Job[None], list[Device], ExitStack]] = {}
        self._descendants, self._claims_before = Descendants(), 0
        self._finish_order = campaign.folder / finish_order(submission)
        self._is_signalled = self._ending = self._has_waited = False

    @property
    def _draining(self) -> bool:
        return self._is_signalled or self._finish_order.exists()

    def run(self) -> None:
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, self._note_signal)
        # A scheduler that was killed leaves its claims running, on GPUs that this one needs.
        while not self._draining and any(
            each["submission"] and is_alive(each["process"])
            for each in History(self._campaign).open_allocations().values()
        ):
            time.sleep(10 * _POLL_SECONDS)
        while not self._ending:
            has_work = self._free and self._waiting and not self._draining
            if has_work and History(self._campaign).stop is None:
                self._start_next()
            elif not self._running:
                break
            time.sleep(_POLL_SECONDS)
            for turn, (job, gpus, locks) in list(self._running.items()):
                if job.done():
                    del self._running[turn]
                    self._end_strays()
                    locks.close()
                    # GPUs that one allocation could not use would fail the next one too.
                    if self._took_claim(turn):
                        self._free.append(gpus)
        self._running.clear()
        self._end_strays()

    def _start_next(self) -> None:
        """Start the next turn on a free share of the GPUs, unless other campaigns hold them all."""
        for share in self._free:
            if locks := lock_gpus(gpu["uuid"] for gpu in share):
                break
        else:
            if not self._has_waited:
                print("Waiting for GPUs that another campaign of yours is using.", flush=True)
            self._has_waited = True
            time.sleep(10 * _POLL_SECONDS)
            return
        # The job asks again. Asking here saves starting one for nothing.
        if wanted_claim(self._campaign, turn := self._waiting.popleft()) is None:
            self._waiting.clear()
            locks.close()
            return
        self._free.remove(share)
        if self._campaign.plan.design.is_adaptive:  # its jobs run one at a time
            self._claims_before = len(History(self._campaign).claims)
        gpus = [gpu["index"] for gpu in share]
        folder, protocol = self._campaign.folder, self._campaign.plan.protocol
        if gpus:  # submitit sets only CUDA's variable
            os.environ[protocol.vendor.visibility_variable] = ",".join(map(str, gpus))
            for name in protocol.vendor.rival_variables:
                os.environ.pop(name, None)
        timed = with_time_limit(self._campaign.plan, self._record.get("wall_minutes"))
        executor = local_executor(folder / LOGS, self._site, timed.protocol.resource_cap, gpus)
        in_job = bool(self._record.get("inside_job"))
        job = executor.submit(run_job, turn, str(folder), self._site_file, self._submission, in_job)
        self._running[turn] = job, share, locks

    def _took_claim(self, turn: int) -> bool:
        """Whether the job of this turn, which has ended, took a claim."""
        if not self._campaign.plan.design.is_adaptive:
            return self._campaign.store.exists(claim_record(turn))
        return len(History(self._campaign).claims) > self._claims_before

    def _end_strays(self) -> None:
        """End every process below this one, except those of the running jobs."""
        spare = [int(job.job_id) for job, *_ in self._running.values()]
        self._descendants.end(spare, grace_seconds=2 * CLEANUP_RESERVE_SECONDS)

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        self._is_signalled = True
        self._ending = self._ending or number != signal.SIGUSR1
        with suppress(OSError):  # a search's job looks for this file between its runs
            self._finish_order.touch()


def main(folder: str, submission: str, site_file: str) -> None:
    sys.stdin.read()  # returns when the submitter has recorded this process, or was killed
    campaign = open_campaign(folder)
    if int(submission) in History(campaign).submitted_jobs:  # else nobody could find or stop us
        LocalScheduler(campaign, int(submission), site_file or None).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
