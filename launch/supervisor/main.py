"""The process that owns one run: sampler, trainer, limits, cleanup and the exit record.

It is separate from the claim's process, so that either one can clean up if the other is killed.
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

from ...monitors.devices.base import SourceSpec
from ...monitors.devices.host import memory_kills
from ...monitors.sampling.main import CANNOT_WRITE, SamplerJob
from ...protocols.hashing import PinnedFile, was_written
from ...protocols.secrets import remember_values
from ...protocols.timing import TERM_GRACE_SECONDS
from ...results.store.files import Store, disk_reserve, hash_run_files
from ...results.store.records import EVENTS, EXIT, LOG, Exit, Launch
from .descendants import Descendants
from .hang_watch import HangWatch
from .log_capture import LogCapture
from .sampler_client import SamplerProcess
from .secret_removal import SecretWatch, remove_secrets

INTERRUPTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_CANNOT_EXECUTE = 127
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)


class SupervisorJob(TypedDict):
    """What the supervisor is told, through a pipe."""

    root: str
    salt: str
    run: str  # the run's folder, from the root
    head_run: str | None  # the head node's folder for this run, if this is another node
    launch: Launch
    environment: dict[str, str]
    secrets: list[str]  # those that the starting process knows
    source: SourceSpec
    spare_uuids: list[str]
    idle_mib: float
    pins: dict[str, PinnedFile]
    timeout_seconds: float | None
    hang_timeout_seconds: float
    echo: bool


class Supervisor:
    """Starts the sampler and the trainer, waits for an ending, and records it."""

    needs_the_sampler = True  # the trainer is not started without it

    def __init__(self, job: SupervisorJob, lifeline: int) -> None:
        self._job = job
        self._lifeline = lifeline
        self._folder = Path(job["root"], job["run"])
        self._descendants = Descendants()
        self._helper_pids: list[int] = []  # our own children, other than the sampler
        self._interrupt = ""
        self._last_fatal_seconds: float | None = None
        self._wake_end, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (*INTERRUPTS, signal.SIGCHLD):
            signal.signal(number, self._note_signal)
        self._origin, self._origin_at = time.monotonic(), time.time()

    def run(self) -> None:
        with disk_reserve(self._folder):
            record = self._supervise()
        store = Store(Path(self._job["root"]), self._job["salt"])
        store.create(f"{self._job['run']}/{EXIT}", record)

    def _supervise(self) -> Exit:
        kills_before = memory_kills()
        sampler = self._start_sampler()
        log = self._open_log()
        may_start = sampler.wait_until_ready() or not self.needs_the_sampler
        secrets = SecretWatch(self._folder)
        start, trainer, exit_code = self._now(), None, None
        ended_by, detail = "start_failure", "The sampler did not start."
        if may_start:
            try:
                trainer = self._start_trainer(log, start)
            except OSError as error:
                exit_code, detail = _CANNOT_EXECUTE, f"{error.filename}: {error.strerror}."
                os.write(log.write_end, os.fsencode(f"rlvram: configuration error: {detail}\n"))
            else:
                ended_by, detail = self._watch(trainer.pid, sampler, log)
        end = self._now()
        secrets.end(wait=ended_by != "capacity")
        grace_seconds = 0 if ended_by == "capacity" else TERM_GRACE_SECONDS
        survivors = self._descendants.end([sampler.pid, *self._helper_pids], grace_seconds)
        cleaned = self._now()
        sampler_error = sampler.stop(self._job["launch"]["rule"]["max_gap_ms"] / 1000)
        self._descendants.end(survivors, grace_seconds=0)
        log.close()
        if trainer:
            exit_code = self._descendants.exit_codes.get(trainer.pid)
        if ended_by == "exit" and exit_code in _TERMINATED and self._interrupt:
            # Slurm signals every process of a job, and reached the trainer before us.
            ended_by, detail = "interrupt", self._interrupt
        trace_error = sampler_error if sampler_error.startswith(CANNOT_WRITE) else ""
        return Exit(
            origin_at=self._origin_at,
            clock_step_seconds=round(time.time() - self._origin_at - self._now(), 3),
            start_seconds=start,
            end_seconds=end,
            cleaned_seconds=cleaned,
            last_fatal_seconds=self._last_fatal_seconds,
            exit_code=exit_code,
            ended_by=ended_by,
            detail=detail,
            survivors=survivors,
            host_memory_kills=memory_kills() - kills_before,
            sampler_error=sampler_error,
            write_error=str(log.error or trace_error),
            changed_pins=[name for name, pin in self._job["pins"].items() if was_written(pin)],
            steps_printed_after_error=log.steps_printed_after_error,
            error_lag_seconds=round(log.error_lag_seconds, 3),
            files=self._sealed_files(),
        )

    def _watch(self, pid: int, sampler: SamplerProcess, log: LogCapture) -> tuple[str, str]:
        """Wait until the run ends or must be ended. Returns the exit's `ended_by` and `detail`."""
        limit_seconds = self._job["timeout_seconds"]
        hang_seconds = self._job["hang_timeout_seconds"]
        deadline = time.monotonic() + (limit_seconds or math.inf)
        head = self._job["head_run"]
        head_folder = Path(self._job["root"], head) if head else None
        hang = HangWatch(self._folder, hang_seconds, head_folder, deadline)
        while True:
            interrupt = self._interrupt  # read first, so that an earlier exit is always seen
            self._descendants.reap()
            exit_code = self._descendants.exit_codes.get(pid)
            if interrupt and exit_code != 0:
                return "interrupt", interrupt
            if exit_code is not None:
                return "exit", interrupt
            if sampler.over_capacity:
                return "capacity", ""
            if sampler.ended:  # the rest would have no peak, and no watch for other processes
                return "sampler_lost", "The sampler ended before the run."
            if hang.hung(log.fatal_count) and not log.went_on:
                return "hang", f"It made no progress for {hang_seconds:g} s or more after an error."
            if time.monotonic() >= deadline:
                return "timeout", f"It passed its time limit of {limit_seconds:g} s."
            watched = [self._wake_end, self._lifeline, sampler.output]
            pause = min(deadline, hang.next_check) - time.monotonic()
            woken = select.select(watched, [], [], min(max(0, pause), 3600))[0]
            if self._wake_end in woken:
                os.read(self._wake_end, 4096)
            if sampler.output in woken:
                sampler.listen(0)
            if self._lifeline in woken:
                message = os.read(self._lifeline, 4096).decode().partition("\n")[0]
                self._interrupt = message or "The process that started it was killed."

    def _open_log(self) -> LogCapture:
        return LogCapture(self._folder / LOG, self._job["echo"], self._note_fatal)

    def _start_sampler(self) -> SamplerProcess:
        return SamplerProcess(self._sampler_job())

    def _start_trainer(self, log: LogCapture, start_seconds: float) -> "subprocess.Popen[bytes]":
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
            spare_uuids=self._job["spare_uuids"],
            resident_limit_mib=self._job["idle_mib"],
            interval_ms=launch["interval_ms"],
            enforced_capacity_mib=launch["rule"]["enforced_capacity_mib"],
            origin=self._origin,
            root_pid=os.getpid(),
            folder=str(self._folder),
            events_path=str(self._folder / EVENTS),
            heartbeat=False,
            gpu_lists=None,
            job_id=launch.get("job_id"),
        )

    def _sealed_files(self) -> dict[str, str]:
        """Remove secrets from the evidence, hash it, and sync it before the record names it."""
        remember_values(self._job["secrets"])
        remove_secrets(self._folder)
        files = hash_run_files(self._folder)
        for name in files:
            with suppress(OSError), (self._folder / name).open("rb") as file:
                os.fsync(file.fileno())
        return files

    def _now(self) -> float:
        return round(time.monotonic() - self._origin, 3)

    def _note_fatal(self) -> None:
        self._last_fatal_seconds = self._now()
        self._wake()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        if number != signal.SIGCHLD:
            self._interrupt = self._interrupt or signal_sentence(number)


def signal_sentence(number: int) -> str:
    warning = ", the warning of the time limit" if number == signal.SIGUSR2 else ""
    return f"{signal.Signals(number).name} arrived{warning}."


def main(kind: type[Supervisor] = Supervisor) -> None:
    job_end, lifeline = map(int, sys.argv[1:])
    with os.fdopen(job_end) as file:
        job = json.load(file)
    try:
        kind(job, lifeline).run()
    except OSError as error:
        with suppress(BrokenPipeError):
            os.write(lifeline, str(error).encode())
        sys.exit(1)


if __name__ == "__main__":
    main()
