"""The sampler process. It reads its job from standard input, and stops when that closes.

It answers `ready` after its first sample, `over` when a sample passes the enforced capacity, and
`sampled` after its last.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ..devices.base import UNKNOWN, DeviceError, Reading, SourceSpec, is_host, open_source
from ..process_tree import ProcessTree
from ..tree_memory import TreeMemory
from .foreign_processes import ForeignWatch
from .writer import TraceWriter

READY, OVER_CAPACITY, SAMPLED = b"ready\n", b"over\n", b"sampled\n"
CANNOT_WRITE = "The trace cannot be written: "
_PROCESS_POLL_SECONDS = 1.0


class SamplerJob(TypedDict):
    """What to sample, how often, and where to write it."""

    source: SourceSpec
    uuids: list[str]
    interval_ms: int
    enforced_capacity_mib: float | None
    origin: float  # the monotonic time that the trace calls zero
    root_pid: int
    folder: str
    events_path: str


class Sampler:
    """Samples the devices of one run into its trace."""

    def __init__(self, job: SamplerJob) -> None:
        self._job = job
        self._source = open_source(job["source"], job["root_pid"])
        self._foreign = ForeignWatch(self._source, job["uuids"], ProcessTree(job["root_pid"]))
        self._writer = TraceWriter(
            Path(job["folder"]), len(job["uuids"]), job["events_path"], job["origin"]
        )
        self._capacity_mib = job["enforced_capacity_mib"] or float("inf")
        self._device_is_host = is_host(job["source"]["kind"])
        self._host_mib = UNKNOWN
        self._stopping = False

    def run(self) -> OSError | None:
        """Sample until told to stop. Returns the error if the files could not be written."""
        interval = self._job["interval_ms"] / 1000
        threading.Thread(target=self._watch_processes, daemon=True).start()
        start = time.monotonic()
        self._sample()
        os.write(1, READY)
        # Deadlines are multiples of the interval, so a late sample never delays the next.
        while not select.select([0], [], [], interval - (time.monotonic() - start) % interval)[0]:
            self._sample()
        self._stopping = True
        self._sample()
        self._look_for_foreign()
        with suppress(BrokenPipeError):  # the supervisor was killed; keep the trace all the same
            os.write(1, SAMPLED)
        return self._writer.close()

    def _sample(self) -> None:
        row = [time.monotonic() - self._job["origin"], self._host_mib]
        for uuid in self._job["uuids"]:
            try:
                reading = self._source.read(uuid)
            except DeviceError as error:
                reading = Reading(UNKNOWN)
                self._writer.add_finding("error", str(error))
            row += reading
            if self._device_is_host:
                row[1] = reading.used_mib
            if reading.used_mib > self._capacity_mib:
                self._capacity_mib = float("inf")
                os.write(1, OVER_CAPACITY)
        self._writer.samples.append(tuple(row))

    def _watch_processes(self) -> None:
        memory = TreeMemory(self._job["root_pid"], _PROCESS_POLL_SECONDS)
        while not self._stopping:
            self._look_for_foreign()
            time.sleep(_PROCESS_POLL_SECONDS)
            if not self._device_is_host:
                self._host_mib = memory.read_mib()

    def _look_for_foreign(self) -> None:
        for kind, detail in self._foreign.poll():
            self._writer.add_finding(kind, detail)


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
