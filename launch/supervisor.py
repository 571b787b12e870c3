"""The process that owns one run: sampler, trainer, limits, cleanup and the exit record.

It is apart from the claim's process so that either one cleans up if the other is killed.
"""

import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import TypedDict

from ..monitors.host import memory_kills
from ..monitors.sampler import CANNOT_WRITE, SamplerJob
from ..monitors.source import SourceSpec
from ..protocols.timing import TERM_GRACE_SECONDS
from ..results.records import EVENTS, EXIT, LOG, METRICS, Exit, Launch
from ..results.run_files import hash_run_files
from ..results.store import DRAFT_PREFIX, Store
from .cleanup import Descendants
from .log_capture import LogCapture
from .sampler_process import SamplerProcess

INTERRUPTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_CANNOT_EXECUTE = 127
_SPARE_BYTES = 2**16


class SupervisorJob(TypedDict):
    root: str
    salt: str
    run: str  # the run's folder, from the root
    launch: Launch
    environment: dict[str, str]
    source: SourceSpec
    timeout_seconds: float | None
    hang_timeout_seconds: float
    echo: bool


class HangWatch:
    """After a fatal error, a run must show progress in its evidence files or be ended."""

    def __init__(self, folder: Path, timeout_seconds: float) -> None:
        self._files = (folder / EVENTS, folder / METRICS)
        self._timeout_seconds = timeout_seconds
        self._fatal_count = 0
        self._settled_bytes: int | None = None
        self.next_look = math.inf

    def hung(self, fatal_count: int) -> bool:
        now = time.monotonic()
        if fatal_count > self._fatal_count and self.next_look == math.inf:
            # What a dying run writes as it unwinds is no progress, so let that settle first.
            self.next_look, self._settled_bytes = now + self._timeout_seconds / 10, None
        self._fatal_count = fatal_count
        if now < self.next_look:
            return False
        size = sum(file.stat().st_size for file in self._files if file.is_file())
        if self._settled_bytes is None:
            self.next_look, self._settled_bytes = now + self._timeout_seconds * 0.9, size
            return False
        self.next_look = math.inf
        return size == self._settled_bytes


class Supervisor:
    def __init__(self, job: SupervisorJob, lifeline: int) -> None:
        self._job = job
        self._lifeline = lifeline
        self._folder = Path(job["root"], job["run"])
        self._descendants = Descendants()
        self._interrupt = ""
        self._wake_end, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (*INTERRUPTS, signal.SIGCHLD):
            signal.signal(number, self._note_signal)
        self._origin, self._origin_at = time.monotonic(), time.time()

    def run(self) -> None:
        spare = self._folder / f"{DRAFT_PREFIX}spare"  # room for the exit record on a full disk
        with suppress(OSError):
            spare.write_bytes(os.urandom(_SPARE_BYTES))
        kills_before = memory_kills()
        log = LogCapture(self._folder / LOG, self._job["echo"], self._wake)
        sampler = SamplerProcess(self._sampler_job())
        ready = sampler.wait_until_ready()
        start, trainer, exit_code = self._now(), None, None
        ended_by, detail = "start_failure", "The sampler did not start."
        if ready:
            try:
                trainer = self._start_trainer(log)
            except OSError as error:
                exit_code, detail = _CANNOT_EXECUTE, f"{error.filename}: {error.strerror}."
                os.write(log.write_end, os.fsencode(f"rlvram: configuration error: {detail}\n"))
            else:
                ended_by, detail = self._watch(trainer.pid, sampler, log)
        end = self._now()
        grace_seconds = 0 if ended_by == "capacity" else TERM_GRACE_SECONDS
        survivors = self._descendants.end([sampler.pid], grace_seconds)
        cleaned = self._now()
        sampler_error = sampler.stop()
        self._descendants.end(survivors, grace_seconds=0)
        spare.unlink(missing_ok=True)
        log.close()
        trace_error = sampler_error if sampler_error.startswith(CANNOT_WRITE) else ""
        record = Exit(
            origin_at=self._origin_at,
            clock_step_seconds=round(time.time() - self._origin_at - self._now(), 3),
            start_seconds=start,
            end_seconds=end,
            cleaned_seconds=cleaned,
            exit_code=self._descendants.exit_codes.get(trainer.pid) if trainer else exit_code,
            ended_by=ended_by,
            detail=detail,
            survivors=survivors,
            host_memory_kills=memory_kills() - kills_before,
            sampler_error=sampler_error,
            write_error=str(log.error or trace_error),
            files=self._sealed_files(),
        )
        Store(Path(self._job["root"]), self._job["salt"]).create(
            f"{self._job['run']}/{EXIT}", record
        )

    def _watch(self, pid: int, sampler: SamplerProcess, log: LogCapture) -> tuple[str, str]:
        """Sleep until the run ends or must be ended, and say which."""
        limit, patience = self._job["timeout_seconds"], self._job["hang_timeout_seconds"]
        deadline = time.monotonic() + (limit or math.inf)
        hang = HangWatch(self._folder, patience)
        while True:
            self._descendants.reap()
            if self._interrupt:
                return "interrupt", self._interrupt
            if pid in self._descendants.exit_codes:
                return "exit", ""
            if sampler.over_capacity:
                return "capacity", ""
            if hang.hung(log.fatal_count):
                return "hang", f"It made no progress for {patience:g} s after a fatal error."
            if time.monotonic() >= deadline:
                return "timeout", f"It passed its time limit of {limit:g} s."
            watched = [self._wake_end, self._lifeline, *([] if sampler.ended else [sampler.output])]
            pause = min(deadline, hang.next_look) - time.monotonic()
            woken = select.select(watched, [], [], min(max(0, pause), 3600))[0]
            if self._wake_end in woken:
                os.read(self._wake_end, 4096)
            if sampler.output in woken:
                sampler.listen(0)
            if self._lifeline in woken:
                said = os.read(self._lifeline, 4096).decode().partition("\n")[0]
                self._interrupt = said or "The process that started it was killed."

    def _start_trainer(self, log: LogCapture) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            self._job["launch"]["command"],
            cwd=self._job["launch"]["cwd"],
            env=self._job["environment"],
            stdout=log.write_end,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a trainer that signals its own group must not reach us
        )

    def _sampler_job(self) -> SamplerJob:
        launch = self._job["launch"]
        return SamplerJob(
            source=self._job["source"],
            uuids=[device["uuid"] for device in launch["devices"]],
            interval_ms=launch["interval_ms"],
            enforced_capacity_mib=launch["rule"]["enforced_capacity_mib"],
            origin=self._origin,
            root_pid=os.getpid(),
            folder=str(self._folder),
            events_path=str(self._folder / EVENTS),
        )

    def _sealed_files(self) -> dict[str, str]:
        """Hash the evidence, and sync it so that the record never outlives it."""
        files = hash_run_files(self._folder)
        for name in files:
            with suppress(OSError), (self._folder / name).open("rb") as file:
                os.fsync(file.fileno())
        return files

    def _now(self) -> float:
        return round(time.monotonic() - self._origin, 3)

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        if number != signal.SIGCHLD:
            self._interrupt = self._interrupt or signal_sentence(number)


def signal_sentence(number: int) -> str:
    warning = ", the warning of the time limit" if number == signal.SIGUSR2 else ""
    return f"{signal.Signals(number).name} arrived{warning}."


def main() -> None:
    job_end, lifeline = map(int, sys.argv[1:])
    with os.fdopen(job_end) as file:
        job = json.load(file)
    try:
        Supervisor(job, lifeline).run()
    except OSError as error:
        os.write(lifeline, str(error).encode())
        sys.exit(1)


if __name__ == "__main__":
    main()
