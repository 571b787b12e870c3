"""The supervisor of `measure`. The job is the user's: only they or their time limit may end it."""

import json
import math
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from ...results.run.unfinished import STARTED, Started
from ...results.store.files import Store
from ...results.store.liveness import identify
from ...results.store.records import LOG
from .forwarding import COMMAND_PREFIX, END_NOW, STOP_SIGNALS, send_to_command
from .log_capture import LogCapture
from .main import Supervisor, SupervisorJob, main, signal_sentence
from .output_relay import RelayedLog
from .sampler_client import RestartedSampler, SamplerProcess

SAVING_SECONDS = 600  # for what a script started, once TERM or INT has ended the script itself
_LOOK_SECONDS = 1.0
_GROUP_LOOK_SECONDS = 0.1


class Watcher(Supervisor):
    """Goes on through every fault of its own, and passes signals on to the command."""

    def __init__(self, job: SupervisorJob, lifeline: int) -> None:
        self._has_lifeline = True
        self._orders: list[str] = []  # signals to pass on, by name
        self._asked_to_stop = ""
        self._warning = ""
        super().__init__(job, lifeline)

    def _open_log(self) -> LogCapture:
        log = RelayedLog(self._folder / LOG, self._job["echo"], self._note_fatal)
        self._helper_pids.append(log.standby.pid)
        return log

    def _start_sampler(self) -> tuple[SamplerProcess, bool]:
        sampler = RestartedSampler(self._sampler_job(), self._job["launch"]["rule"]["max_gap_ms"])
        sampler.wait_until_ready()
        return sampler, True

    def _start_trainer(self, log: LogCapture, start_seconds: float) -> "subprocess.Popen[bytes]":
        with suppress(OSError):
            record = Started(
                origin_at=self._origin_at, start_seconds=start_seconds, supervisor=identify()
            )
            Store(Path(self._job["root"])).create(f"{self._job['run']}/{STARTED}", record)
        command = super()._start_trainer(log, start_seconds)
        with suppress(OSError):
            os.write(
                self._lifeline, f"{COMMAND_PREFIX}{json.dumps(identify(command.pid))}\n".encode()
            )
        return command

    def _watch(self, pid: int, sampler: SamplerProcess, log: LogCapture) -> tuple[str, str]:
        limit = self._job["timeout_seconds"]
        deadline, saved_by = time.monotonic() + (limit or math.inf), math.inf
        while END_NOW not in self._orders:
            has_exited = self._has_exited(pid)
            if has_exited and not self._asked_to_stop:
                return "exit", self._warning
            if has_exited:
                saved_by = min(saved_by, deadline, time.monotonic() + SAVING_SECONDS)
                if time.monotonic() >= saved_by or not _group_exists(pid):
                    break
            elif time.monotonic() >= deadline:
                return "timeout", f"It passed its time limit of {limit:g} s."
            self._pass_orders_on(pid)
            pause = _GROUP_LOOK_SECONDS if has_exited else _LOOK_SECONDS
            self._sleep(sampler, min(pause, deadline - time.monotonic()))
        return "interrupt", self._asked_to_stop or signal_sentence(signal.SIGINT)

    def _has_exited(self, pid: int) -> bool:
        self._descendants.reap()
        exit_codes = self._descendants.exit_codes  # days of orphans would add up
        self._descendants.exit_codes = {pid: exit_codes[pid]} if pid in exit_codes else {}
        return pid in exit_codes

    def _pass_orders_on(self, pid: int) -> None:
        while self._orders:
            number = signal.Signals[self._orders.pop(0)]
            was_sent = send_to_command(pid, number)
            if number in STOP_SIGNALS:
                self._asked_to_stop = self._asked_to_stop or signal_sentence(number)
            elif was_sent:
                self._warning = f"{number.name} was passed on to the command."

    def _sleep(self, sampler: SamplerProcess, seconds: float) -> None:
        watched = [self._wake_end]
        watched += [self._lifeline] if self._has_lifeline else []
        watched += [] if sampler.ended else [sampler.output]
        woken = select.select(watched, [], [], max(0, seconds))[0]
        if self._wake_end in woken:
            os.read(self._wake_end, 4096)
        if self._lifeline in woken:
            said = b""
            with suppress(OSError):
                said = os.read(self._lifeline, 4096)
            self._has_lifeline = bool(said)
            self._orders += said.decode().split()
        sampler.keep_alive()

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        """One that comes straight to us came to every process of the job, the command included."""
        if number in STOP_SIGNALS:
            super()._note_signal(number, frame)
        if number != signal.SIGCHLD and not self._has_lifeline:
            self._orders.append(signal.Signals(number).name)  # the user has no one else to tell


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main(Watcher)
