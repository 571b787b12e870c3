"""The sampler process. It reads its job from standard input, and stops when that closes.

It answers `ready` after its first sample, `over` when a sample passes the enforced capacity, and
`sampled` after its last. If asked for a heartbeat, it says `alive` while it samples, and `gpus`
with the run's processes that have come onto a GPU.
"""

import json
import math
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ..devices.base import UNKNOWN, Activity, DeviceError, SourceSpec, is_host, open_source
from ..process_tree import InheritingProcesses, JobProcesses, ProcessTree
from ..trace.format import Finding
from ..tree_memory import TreeMemory
from .foreign_processes import ForeignWatch, SpareWatch, VisibilityWatch
from .writer import TraceWriter

READY, OVER_CAPACITY, SAMPLED = b"ready\n", b"over\n", b"sampled\n"
ALIVE, HEARTBEAT_SECONDS = b"alive\n", 2.0
ON_GPUS = b"gpus"
CANNOT_WRITE = "The trace cannot be written: "
_SLOW_POLL_SECONDS = 1.0
_STABLE_SURVEY_SECONDS = 30
_MOST_PIDS_SENT = 400  # so many fit in one atomic write to a pipe
# A listing each second can miss a brief trainer, so the first rises in memory each prompt one.
_MOST_EARLY_LISTINGS = 20
_NO_ACTIVITY = Activity()


class SamplerJob(TypedDict):
    """What to sample, how often, and where to write it."""

    source: SourceSpec
    uuids: list[str]
    spare_uuids: list[str]  # other GPUs that the run could reach, and must leave alone
    resident_limit_mib: float
    interval_ms: int
    enforced_capacity_mib: float | None
    origin: float  # the monotonic time that the trace calls zero
    root_pid: int
    folder: str
    events_path: str
    heartbeat: bool
    job_id: str | None  # of a Slurm job whose processes are all the run's own
    gpu_lists: dict[str, str] | None  # under `measure`: the variables that hide the spare GPUs


def answer_seconds(gpu_count: int) -> float:
    """How long a round of slow queries may take, while memory can be read."""
    return 3 + 0.5 * gpu_count


class Sampler:
    """Samples the memory of one run. Every other query has a thread, so that none delays it."""

    def __init__(self, job: SamplerJob) -> None:
        self._job = job
        uuids, root_pid = job["uuids"], job["root_pid"]
        self._uuids, self._origin, self._has_spares = uuids, job["origin"], bool(job["spare_uuids"])
        self._source = open_source(job["source"], root_pid)
        self._writer = TraceWriter(
            Path(job["folder"]), len(uuids), job["events_path"], job["origin"]
        )
        own, visibility = ProcessTree(root_pid), None
        if job["gpu_lists"] is not None:  # a measured script may use srun, even on one node
            own = InheritingProcesses(root_pid, "RLVRAM_EVENTS", job["events_path"])
            visibility = VisibilityWatch(root_pid, job["gpu_lists"])
        if job["job_id"]:
            own = JobProcesses(root_pid, job["job_id"])
        self._foreign = ForeignWatch(self._source, own, job["resident_limit_mib"])
        self._spares = SpareWatch(self._source, job["spare_uuids"], self._foreign, visibility)
        self._interval = job["interval_ms"] / 1000
        self._tick_seconds = min(self._interval, _SLOW_POLL_SECONDS)
        self._capacity_mib = job["enforced_capacity_mib"]
        self._device_is_host = is_host(job["source"]["kind"])
        self._host_mib = self._total_mib = UNKNOWN
        self._stopping, self._list_now = threading.Event(), threading.Event()
        self._early_listings_left = _MOST_EARLY_LISTINGS if job["heartbeat"] else 0
        # This clock advances only with good samples, since a blocked driver already shows as a gap.
        self._sampled_seconds = 0.0
        self._timeout_seconds = answer_seconds(len(uuids) + len(job["spare_uuids"]))
        self._listed_at = dict.fromkeys(uuids, 0.0)
        self._due_seconds = math.inf if self._device_is_host else self._timeout_seconds
        self._activity = [_NO_ACTIVITY] * len(uuids)
        self._activity_read_at = [0.0] * len(uuids)

    def run(self) -> OSError | None:
        """Sample until told to stop. Returns the error if the files could not be written."""
        lister = threading.Thread(target=self._watch_processes, daemon=True)
        if not self._device_is_host:
            threading.Thread(target=self._watch_activity, daemon=True).start()
        start, interval = time.monotonic(), self._interval
        self._sample()
        lister.start()
        os.write(1, READY)
        beat_at = start if self._job["heartbeat"] else math.inf
        # Deadlines are multiples of the interval, so a late sample never delays the next.
        while not select.select([0], [], [], interval - (time.monotonic() - start) % interval)[0]:
            self._sample()
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + HEARTBEAT_SECONDS
                with suppress(BrokenPipeError):
                    os.write(1, ALIVE)
        self._stopping.set()
        self._list_now.set()
        while self._sample():  # until the closing list of processes has come, or is overdue
            lister.join(min(interval, _SLOW_POLL_SECONDS))
            if not lister.is_alive():
                break
        for detail in self._spares.strays(run_has_ended=True):
            self._writer.add_finding(Finding.STRAY, detail)
        with suppress(BrokenPipeError):  # the supervisor was killed; keep the trace all the same
            os.write(1, SAMPLED)
        return self._writer.close()

    def _sample(self) -> bool:
        """Take one sample. Returns False if a reading failed, or a process listing is overdue.

        It runs ten times a second on cold caches, so work that can wait is done on other threads.
        """
        seconds, answered, used = time.monotonic() - self._origin, True, []
        for uuid in self._uuids:
            try:
                used.append(self._source.used_mib(uuid))
            except DeviceError as error:
                used.append(UNKNOWN)
                answered = False
                self._writer.add_finding(Finding.ERROR, str(error))
        if not self._device_is_host:  # if the driver blocked, its answer is for the time after
            seconds = time.monotonic() - self._origin
        if self._capacity_mib and any(mib > self._capacity_mib for mib in used):
            self._capacity_mib = None
            os.write(1, OVER_CAPACITY)
        host_mib = used[0] if self._device_is_host else self._host_mib
        self._writer.samples.append((seconds, host_mib, used, self._activity[:]))
        before_mib, self._total_mib = self._total_mib, sum(used)
        if self._early_listings_left and self._total_mib > before_mib:
            self._early_listings_left -= 1
            self._list_now.set()
        if self._has_spares:
            self._spares.sample(self._total_mib)
        if answered:
            self._sampled_seconds += self._tick_seconds
        return (self._sampled_seconds <= self._due_seconds or self._lists_are_fresh()) and answered

    def _lists_are_fresh(self) -> bool:
        """Whether every GPU's processes were listed lately. Also drops stale activity readings."""
        stale_before = self._sampled_seconds - self._timeout_seconds
        for index, read_at in enumerate(self._activity_read_at):
            if read_at < stale_before:
                self._activity[index] = _NO_ACTIVITY
        listed_at = min(self._listed_at.values())
        self._due_seconds = min(listed_at, *self._activity_read_at) + self._timeout_seconds
        if listed_at < stale_before:
            detail = f"No list of a GPU's processes came for {self._timeout_seconds:g} s."
            self._writer.add_finding(Finding.UNLISTED, detail)
        return listed_at >= stale_before

    def _watch_processes(self) -> None:
        memory = TreeMemory(self._job["root_pid"], _SLOW_POLL_SECONDS, _STABLE_SURVEY_SECONDS)
        pids: set[int] = set()  # the run's processes on its GPUs
        while not self._device_is_host:  # host memory counts only our own processes
            closing, due = self._stopping.is_set(), time.monotonic() + _SLOW_POLL_SECONDS
            listed = [self._list_processes(uuid) for uuid in self._uuids]
            self._spares.list_processes()
            for detail in self._spares.strays(run_has_ended=False):
                self._writer.add_finding(Finding.STRAY, detail)
            sent_pids, pids = pids, set().union(*self._foreign.ours.values())
            if self._job["heartbeat"] and (new := list(pids - sent_pids)[:_MOST_PIDS_SENT]):
                with suppress(BrokenPipeError):
                    os.write(1, ON_GPUS + b"".join(b" %d" % pid for pid in new) + b"\n")
            if closing and all(listed):
                return
            if closing:
                time.sleep(_SLOW_POLL_SECONDS)
            elif self._list_now.wait(due - time.monotonic()):
                self._list_now.clear()
            else:
                self._host_mib = memory.read_mib()

    def _list_processes(self, uuid: str) -> bool:
        try:
            findings = self._foreign.findings(uuid)
        except DeviceError as error:
            self._writer.add_finding(Finding.ERROR, str(error))
            return False
        for kind, detail in findings:
            self._writer.add_finding(kind, detail)
        self._listed_at[uuid] = self._sampled_seconds
        return True

    def _watch_activity(self) -> None:
        while True:
            for index, uuid in enumerate(self._uuids):
                activity = self._source.activity(uuid)
                self._activity_read_at[index] = self._sampled_seconds
                self._activity[index] = activity
            time.sleep(_SLOW_POLL_SECONDS)


def main() -> None:
    # Slurm signals every process of a job, and the trace must outlast the trainer.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        error: Exception | None = Sampler(json.loads(sys.stdin.readline())).run()
    except (DeviceError, OSError) as failure:
        error = failure
    if error:
        print(f"{CANNOT_WRITE}{error}" if isinstance(error, OSError) else error, flush=True)
    os._exit(1 if error else 0)  # a thread may be blocked inside the driver


if __name__ == "__main__":
    main()
