"""The supervisor of `measure`. It ends the user's job only on their signal or time limit."""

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

from ...monitors.devices.base import is_host
from ...monitors.process_tree import children_of, seconds_since_boot
from ...results.run.unfinished import STARTED, Started
from ...results.store.files import Store
from ...results.store.liveness import identify
from ...results.store.records import LOG, Exit, JobEnding
from .client import COMMAND_PREFIX, END_NOW, STOP_SIGNALS, send_to_command
from .job.follower import MOST_NAMED, JobFollower
from .job.leftovers import UNKNOWN_SECONDS
from .job.program import Program
from .log_capture import LogCapture
from .main import Supervisor, SupervisorJob, main, signal_sentence
from .relayed_log import RelayedLog
from .sampler_client import RestartedSampler, SamplerProcess

_POLL_SECONDS = 3.0  # the sampler's heartbeat normally wakes us sooner


class Watcher(Supervisor):
    """A supervisor that survives its own faults, and passes signals on to the command."""

    needs_the_sampler = False

    def __init__(self, job: SupervisorJob, lifeline: int) -> None:
        self._has_lifeline = True
        self._orders: list[str] = []  # signals to pass on, by name
        self._asked_to_stop = ""
        self._stop_signal = 0
        self._stopped_groups: set[int] = set()
        self._warning = ""
        self._job_ending = JobEnding()
        super().__init__(job, lifeline)

    def _supervise(self) -> Exit:
        ended = super()._supervise()
        fatal_seconds = ended["last_fatal_seconds"]
        ended_well = self._job_ending.get("trainers_exited_with_0")
        if ended_well and fatal_seconds and (error_at := self._follower.added_error_at):
            # The step that shows that an error was survived may have come before a poll logged it.
            error_seconds = self._now() - (seconds_since_boot() - error_at)
            lag_seconds = round(fatal_seconds - error_seconds, 3)
            ended["error_lag_seconds"] = max(lag_seconds, ended["error_lag_seconds"])
        return {**ended, **self._job_ending}

    def _open_log(self) -> LogCapture:
        self._log = RelayedLog(self._folder / LOG, self._job["echo"], self._note_fatal)
        self._helper_pids.append(self._log.standby.pid)
        return self._log

    def _start_sampler(self) -> SamplerProcess:
        max_gap_ms = self._job["launch"]["rule"]["max_gap_ms"]
        variables = self._job["environment"].items()
        lists = {name: value for name, value in variables if name.endswith("_VISIBLE_DEVICES")}
        self._sampler = RestartedSampler({**self._sampler_job(), "gpu_lists": lists}, max_gap_ms)
        return self._sampler

    def _start_trainer(self, log: LogCapture, start_seconds: float) -> "subprocess.Popen[bytes]":
        with suppress(OSError):
            record = Started(
                origin_at=self._origin_at, start_seconds=start_seconds, supervisor=identify()
            )
            Store(Path(self._job["root"])).create(f"{self._job['run']}/{STARTED}", record)
        on_host = is_host(self._job["source"]["kind"])
        self._follower = JobFollower(self._folder, self._log, on_host, self._own_pids, self._wake)
        self._job["environment"]["RLVRAM_ENDINGS"] = self._follower.reports_path
        command = super()._start_trainer(log, start_seconds)
        with suppress(OSError):
            process = json.dumps(identify(command.pid))
            os.write(self._lifeline, f"{COMMAND_PREFIX}{process}\n".encode())
        return command

    def _watch(self, pid: int, sampler: SamplerProcess, log: LogCapture) -> tuple[str, str]:
        ended_by, detail = self._wait_for_the_job(pid, sampler)
        ending, cut_short = self._follower.close(self._descendants.exit_codes.get(pid))
        if ended_by != "exit":
            return ended_by, detail
        self._job_ending = ending
        if cut_short and "trainer_failure" not in ending:
            quiet = f"showed no work for {UNKNOWN_SECONDS // 60} minutes after the script's end"
            return "interrupt", f"{cut_short[0]} {quiet}, and was ended. It may have been the job."
        return ended_by, detail

    def _wait_for_the_job(self, pid: int, sampler: SamplerProcess) -> tuple[str, str]:
        limit_seconds = self._job["timeout_seconds"]
        deadline = time.monotonic() + (limit_seconds or math.inf)
        to_name = self._job["echo"]  # whether the programs that we wait for are still to be named
        while END_NOW not in self._orders:
            awaited = self._follower.awaited  # read first, so that their exit codes are known
            has_exited = self._has_exited(pid)
            if has_exited and (awaited == [] or {*children_of(os.getpid())} <= self._own_pids()):
                if self._asked_to_stop:
                    break
                return "exit", self._warning
            if time.monotonic() >= deadline:
                if self._asked_to_stop:
                    break
                return "timeout", f"It passed its time limit of {limit_seconds:g} s."
            self._pass_orders_on(pid, awaited or [])
            # A program that has just been forked still has its shell's name.
            if awaited and to_name and any(p.last_seen - p.started > 1 for p in awaited):
                to_name, names = False, ", ".join(p.name for p in awaited[:MOST_NAMED])
                message = f"rlvram: the script has ended; waiting for {names}.\n"
                with suppress(OSError):
                    os.write(2, os.fsencode(message))
            self._sleep(sampler, min(_POLL_SECONDS, deadline - time.monotonic()))
            if sampler.gpu_pids:
                self._follower.note_gpu_pids(sampler.gpu_pids)
                sampler.gpu_pids = set()
        return "interrupt", self._asked_to_stop or signal_sentence(signal.SIGINT)

    def _has_exited(self, pid: int) -> bool:
        had_exited = pid in self._descendants.exit_codes
        self._descendants.reap()
        exit_codes = self._descendants.exit_codes  # keep only the script's, or orphans' pile up
        self._descendants.exit_codes = {pid: exit_codes[pid]} if pid in exit_codes else {}
        if len(exit_codes) > int(had_exited):
            self._follower.note_exits(exit_codes, includes_script=pid in exit_codes)
        return pid in exit_codes

    def _own_pids(self) -> set[int]:
        return {self._sampler.pid, *self._helper_pids}

    def _pass_orders_on(self, pid: int, awaited: list[Program]) -> None:
        """Forward pending signals. After the script's end, they go to the programs that it left."""
        while self._orders:
            number = signal.Signals[self._orders.pop(0)]
            if number in STOP_SIGNALS:
                self._asked_to_stop = self._asked_to_stop or signal_sentence(number)
                self._stop_signal, self._stopped_groups = number, {pid}
                send_to_command(pid, number)
                continue
            receivers = [program.pid for program in awaited if program.is_orphan] or [pid]
            if [receiver for receiver in receivers if send_to_command(receiver, number)]:
                self._warning = f"{number.name} was passed on to the command."
        for program in awaited if self._stop_signal else ():
            with suppress(ProcessLookupError):
                if (group := os.getpgid(program.pid)) not in self._stopped_groups:
                    self._stopped_groups.add(group)
                    send_to_command(group, self._stop_signal)

    def _sleep(self, sampler: SamplerProcess, seconds: float) -> None:
        watched = [self._wake_end]
        watched += [self._lifeline] if self._has_lifeline else []
        watched += [] if sampler.ended else [sampler.output]
        woken = select.select(watched, [], [], max(0, seconds))[0]
        if self._wake_end in woken:
            os.read(self._wake_end, 4096)
        if self._lifeline in woken:
            message = b""
            with suppress(OSError):
                message = os.read(self._lifeline, 4096)
            self._has_lifeline = bool(message)
            self._orders += message.decode().split()
        sampler.keep_alive()

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        """A signal sent straight to us went to every process of the job, so it is not forwarded."""
        if number in STOP_SIGNALS:
            super()._note_signal(number, frame)
        if number != signal.SIGCHLD and not self._has_lifeline:
            self._orders.append(signal.Signals(number).name)  # `measure` is gone, so we forward it


if __name__ == "__main__":
    main(Watcher)
