"""Keep a list of the programs that a job starts, with how each one ended."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from ....monitors.process_tree import (
    ProcessTree,
    is_running,
    process_status,
    read_kernel_file,
    seconds_since_boot,
)
from ....protocols.vocabulary import Reason
from ....results.logs.scanner import scan
from ..relayed_log import RelayedLog
from .error_output import ErrorOutput, OutputFile
from .kinds import WORKING_KINDS, Kind, is_ray_job, kind_of, program_name, queues_a_ray_job
from .program import Program
from .reports import Reports, command_words
from .trainers import TrainerFinder

_TERMINATED = re.compile(rb"(^|line \d+: +\d+ )Terminated\b", re.MULTILINE)  # a shell's message
_TRACEBACK = b"Traceback (most recent call last)"
_IGNORED_TRACEBACK = re.compile(rb"(Exception ignored|Logging error ---).*\n.*Traceback")
_DYING_SECONDS = 30
_LAST_WORDS_SECONDS = 1  # a shell or `tee` may print this long after a trainer's end
_PID_REUSE_SECONDS = 300  # until then, an exit code under its pid is the program's own
_MOST_ENDED_KEPT = 200  # trainers and the last crash are always kept

ProcessKey = tuple[int, int]  # pid and start ticks


class _Process(NamedTuple):
    key: ProcessKey
    parent: int
    words: list[str]
    forked: bool


class Programs:
    """What the process tree and the Python processes' own reports have shown so far."""

    def __init__(self, log: RelayedLog, on_host: bool) -> None:
        self._log, self._trainers = log, TrainerFinder(on_host)
        self._tree = ProcessTree(os.getpid())
        self._output = ErrorOutput(log.write_end, self._add_copied_lines)
        self.reports = Reports()
        self._live: dict[ProcessKey, Program] = {}
        self.ended: list[Program] = []
        self._processes: dict[int, _Process] = {}
        self._owners: dict[ProcessKey, Program] = {}
        self._pythons: dict[ProcessKey, Program] = {}  # they have reported, but are no programs
        # The latest processes to end, by pid, as word that one held a GPU may still come.
        self._past_processes: dict[int, tuple[_Process, Program]] = {}  # each with its owner
        self._past_pythons: dict[int, Program] = {}
        self._just_ended: dict[Program, int] = {}  # where the last output of each begins
        self._output_bytes = 0  # of the log, as the latest poll began
        self._polled_at = seconds_since_boot()  # when the latest finished poll began
        # The earliest time of the last fatal error that a poll added to the log.
        self.added_error_at: float | None = None
        self.queued_ray_jobs = 0  # by `ray job submit --no-wait`, and not yet seen to start

    @property
    def live(self) -> list[Program]:
        return list(self._live.values())

    def words_of(self, pid: int) -> list[str]:
        return self._processes[pid].words

    def owner_of(self, pid: int) -> Program | None:
        process = self._processes.get(pid)
        return self._owners.get(process.key) if process else None

    def update(self, ours: Collection[int], on_gpus: set[int], exit_codes: dict[int, int]) -> bool:
        """Poll the job, and return whether a program came or went. `exit_codes` is by child pid."""
        before, looked_at = set(self._live), seconds_since_boot()
        output_bytes, self._output_bytes = self._output_bytes, self._log.offered_bytes
        self._read_processes(ours, on_gpus)
        gone = [self._live.pop(key) for key in self._live.keys() - self._owners.keys()]
        self.ended += gone
        for program in self.live:
            program.last_seen = looked_at
        pythons = self._read_reports()
        missed_at, events_bytes = seconds_since_boot(), self._log.events_bytes()
        for program in (*gone, *pythons):  # each may have ended while we looked
            program.ended, program.events_bytes = missed_at, events_bytes
        self.ended += [p for p in pythons if p.crashed or p.kind is Kind.KNOWN_TRAINER]
        self._mark_trainers(on_gpus)
        self._add_errors_to_the_log([*gone, *pythons])
        self._just_ended |= dict.fromkeys(gone, output_bytes)
        for program, start_bytes in list(self._just_ended.items()):
            if program.kind in WORKING_KINDS and not program.is_watched:
                self._judge_by_output(program, start_bytes)
            if not program.is_trainer or looked_at > (program.ended or 0) + _LAST_WORDS_SECONDS:
                del self._just_ended[program]
        for program in self.ended:
            if looked_at - program.last_seen < _PID_REUSE_SECONDS:
                program.exit_code = exit_codes.get(program.pid, program.exit_code)
        self._forget_the_oldest()
        self._polled_at = looked_at
        return before != self._live.keys()

    def _read_processes(self, ours: Collection[int], on_gpus: set[int]) -> None:
        before, self._processes = self._processes, {}
        for pid in self._tree.members() - set(ours):
            if (status := process_status(pid)) and status.running:
                words = command_words(read_kernel_file(f"/proc/{pid}/cmdline"))
                key = pid, status.start_ticks
                self._processes[pid] = _Process(key, status.parent, words, status.forked)
        for pid in before.keys() - self._processes.keys():
            self._past_processes[pid] = before[pid], self._owners[before[pid].key]
        self._owners = self._find_owners(on_gpus)

    def _find_owners(self, on_gpus: set[int]) -> dict[ProcessKey, Program]:
        owners: dict[ProcessKey, Program] = {}
        # Parents come first, as they began first.
        for process in sorted(self._processes.values(), key=lambda process: process.key[::-1]):
            parent = self._processes.get(process.parent)
            above = owners.get(parent.key) if parent else None
            is_known = process.key in self._live  # its shell may since have become a program
            if not above or above.kind in (Kind.SHELL, Kind.TOOL) or is_known:
                owners[process.key] = self._program(process, above)
            elif parent and not process.forked and is_ray_job(process.words, parent.words):
                self.queued_ray_jobs = max(0, self.queued_ray_jobs - 1)
                owners[process.key] = self._program(process, above)
                owners[process.key].is_ray_job = True
            elif process.key[0] in on_gpus and _may_be_a_part(process, above):
                owners[process.key] = self._program(process, above)
                owners[process.key].is_part = True
            else:
                owners[process.key] = above
        return owners

    def _program(self, process: _Process, shell: Program | None) -> Program:
        if process.key not in self._live:
            new = self._pythons.pop(process.key, None) or Program(*process.key)
            new.parent, self._live[process.key] = shell or self._owners.get(process.key), new
        program = self._live[process.key]
        program.is_orphan = process.parent == os.getpid()
        is_new_command = process.words not in ([], program.words)  # an ending process shows none
        if is_new_command:
            program.words, program.kind = process.words, kind_of(process.words)
            if queues_a_ray_job(process.words):
                self.queued_ray_jobs += 1
        if program.kind in WORKING_KINDS and (is_new_command or not program.output):
            others = {other: each.words for other, each in self._processes.items()}
            if (output := self._output.find(program.pid, others)) is not None:
                program.output = output
        return program

    def _read_reports(self) -> list[Program]:
        """Apply the new reports. Returns the Pythons that have ended without being programs."""
        self._apply_new_reports()
        ended = [key for key in self._pythons if key not in self._owners and not _is_alive(key)]
        self._apply_new_reports()  # one may have reported and ended in between
        pythons = [self._pythons.pop(key) for key in ended]
        self._past_pythons |= {python.pid: python for python in pythons}
        return pythons

    def _apply_new_reports(self) -> None:
        programs = {(p.pid, p.start_ticks): p for p in (*self.ended, *self.live)}
        for report in self.reports.new():
            key = report.key
            report.apply_to(programs.get(key) or self._pythons.setdefault(key, Program(*key)))

    def _mark_trainers(self, on_gpus: set[int]) -> None:
        owners = {pid: program for (pid, _), program in self._owners.items()}
        # A GPU process that has just ended is not in the tree, but must not count as outside it.
        over = {pid for pid in on_gpus - owners.keys() if not is_running(pid)}
        holders = {program for pid in over if (program := self._past_gpu_holder(pid))}
        self.ended += [p for p in holders if p.ended is not None and p not in self.ended]
        self._trainers.mark(owners, self.ended, on_gpus - over, holders)

    def _past_gpu_holder(self, pid: int) -> Program | None:
        """The program of a process that ended before we heard that it held a GPU."""
        program = self._past_pythons.get(pid)
        if pid not in self._past_processes:
            # No poll saw its parent. It may be a trainer's helper, whose good end excuses nothing.
            return program if program and program.exit_code != 0 else None
        process, owner = self._past_processes[pid]
        if owner.pid == pid and owner.kind is Kind.SHELL:  # it was last seen before its exec
            owner.words, owner.kind = [], Kind.OTHER
        if program and process.forked:  # likewise, as a mere fork does not report
            process = process._replace(words=program.words, forked=False)
        if owner.pid == pid or not _may_be_a_part(process, owner):
            return owner
        program = program or Program(*process.key, ended=owner.ended or seconds_since_boot())
        program.words, program.kind = process.words, kind_of(process.words)
        program.parent, program.is_part = owner, True
        return program

    def _add_errors_to_the_log(self, ended: list[Program]) -> None:
        """Copy the files that take errors, and add the reported errors that the log lacks."""
        for program in (*self.live, *ended):
            file = program.output
            if isinstance(file, OutputFile) and not self._output.copy(file, program in ended):
                program.output = False
        for program in (p for p in ended if p.error and not p.output):
            if program.is_trainer or scan([program.error]).diagnosis().kind == Reason.GPU_MEMORY:
                self._log.add_lines(program.error)
                self.added_error_at = program.last_seen

    def _add_copied_lines(self, lines: bytes) -> None:
        self._log.add_lines(lines)
        if scan([lines, b"\n"]).fatal_count:
            self.added_error_at = self._polled_at

    def _judge_by_output(self, program: Program, start_bytes: int) -> None:
        """Look in the log for how a program ended, as it has not said so itself."""
        last_lines = self._log.lines_since(start_bytes)
        program.has_unread_output = last_lines is None
        if last_lines is None:
            return
        scanner = scan([last_lines])
        program.ended_on_an_error |= scanner.diagnosis().kind != Reason.NONE
        others = {p for p in (*self.live, *self._just_ended) if not p.is_part} - {program}
        if not program.is_part and any(p.is_trainer and p.kind in WORKING_KINDS for p in others):
            # Steps after an error may be another trainer's, so they do not show that it went on.
            has_traceback = _TRACEBACK in _IGNORED_TRACEBACK.sub(b"", last_lines)
            program.ended_on_an_error |= scanner.fatal_count > 0 or has_traceback
        # Its shell says so, or has just slept beside it: `train & sleep 1h; kill $!`.
        program.may_have_been_killed |= bool(_TERMINATED.search(last_lines)) or any(
            program_name(other.words) == "sleep"
            and other.parent is program.parent
            and program.began_before(other.last_seen)
            and (other.ended or 0) <= (program.ended or 0)
            and other.last_seen > program.last_seen - _DYING_SECONDS
            for other in self.ended
        )

    def _forget_the_oldest(self) -> None:
        crashes = (program for program in self.ended if program.crashed)
        last_crash = max(crashes, key=lambda program: program.start_ticks, default=None)
        old, latest = self.ended[:-_MOST_ENDED_KEPT], self.ended[-_MOST_ENDED_KEPT:]
        self.ended = [p for p in old if p.is_trainer or p is last_crash] + latest
        for past in (self._past_processes, self._past_pythons):
            for pid in list(past)[:-_MOST_ENDED_KEPT]:
                del past[pid]


def _may_be_a_part(process: _Process, above: Program) -> bool:
    """Whether a process below a program is judged on its own if it holds a GPU."""
    # A worker that its parent forked or spawned is no command of its own.
    is_worker = process.forked or "--multiprocessing-fork" in process.words
    return above.kind in WORKING_KINDS and kind_of(process.words) in WORKING_KINDS and not is_worker


def _is_alive(key: ProcessKey) -> bool:
    status = process_status(key[0])
    return status is not None and status.running and status.start_ticks == key[1]
