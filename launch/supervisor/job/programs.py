"""Keep a list of the programs that a job starts, with how each one ended."""

import atexit
import os
import re
import tempfile
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....monitors.process_tree import ProcessTree, is_running, process_status, read_kernel_file
from ....protocols.vocabulary import Reason
from ....results.logs.scanner import LogScanner
from ....shell.trial.words import is_python
from ..relayed_log import RelayedLog
from .error_output import ErrorOutput, OutputFile
from .kinds import WORKING_KINDS, Kind, is_ray_job, kind_of, program_name, queues_a_ray_job
from .program import Program, seconds_since_boot
from .trainers import TrainerFinder

_RECORD = re.compile(rb"(start|unwatched|error|exit) (\d+) (\d+) ((?:[\da-f]{2})*)\n(.)", re.DOTALL)
_TERMINATED = re.compile(rb"(^|line \d+: +\d+ )Terminated\b", re.MULTILINE)  # a shell's message
_DYING_SECONDS = 30
_PID_REUSE_SECONDS = 300  # until then, an exit code under its pid is the program's own
_MOST_ENDED_KEPT = 200  # trainers and the last crash are always kept

ProcessKey = tuple[int, int]  # pid and start ticks


class Report(NamedTuple):
    """One event in the life of a Python process: its start, an error, or its exit."""

    what: str
    pid: int
    start_ticks: int
    text: bytes
    exit_code: int


class Reports:
    """The file that payload/rlvram_endings.py writes. It is private: it may hold secrets."""

    def __init__(self) -> None:
        self._descriptor, self.path, self._unread = -1, "", b""
        with suppress(OSError):  # the job then runs unwatched
            self._descriptor, self.path = tempfile.mkstemp(prefix="rlvram-")
            atexit.register(Path(self.path).unlink, missing_ok=True)

    def new(self) -> Iterator[Report]:
        content, end = self._unread, 0
        while self.path and (chunk := os.read(self._descriptor, 2**20)):
            content += chunk
        for record in _RECORD.finditer(content):
            what, pid, ticks, text, code = record.groups()
            end = record.end()
            yield Report(what.decode(), int(pid), int(ticks), bytes.fromhex(text.decode()), code[0])
        self._unread = content[end:]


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
        self._output = ErrorOutput(log.write_end, log.add_lines)
        self.reports = Reports()
        self._live: dict[ProcessKey, Program] = {}
        self._ended_trainers: list[Program] = []
        self._ended_others: deque[Program] = deque(maxlen=_MOST_ENDED_KEPT)
        self._last_crash: Program | None = None  # of those that crashed, the one that began last
        self._processes: dict[int, _Process] = {}
        self._owners: dict[ProcessKey, Program] = {}
        self._watched: set[ProcessKey] = set()
        self._errors: dict[ProcessKey, bytes] = {}  # each counts unless exit code 0 follows
        self._dying: set[ProcessKey] = set()  # each has reported an error, but no exit code yet
        self._output_bytes = 0  # of the log, as the latest poll began
        self.queued_ray_jobs = 0  # by `ray job submit --no-wait`, and not yet seen to start

    @property
    def live(self) -> list[Program]:
        return list(self._live.values())

    @property
    def ended(self) -> list[Program]:
        kept, crash = [*self._ended_trainers, *self._ended_others], self._last_crash
        return [*kept, crash] if crash and crash.ended is not None and crash not in kept else kept

    def words_of(self, pid: int) -> list[str]:
        return self._processes[pid].words

    def owner_of(self, pid: int) -> Program | None:
        process = self._processes.get(pid)
        return self._owners.get(process.key) if process else None

    def update(self, ours: Collection[int], on_gpus: set[int], exit_codes: dict[int, int]) -> bool:
        """Poll the job, and return whether a program came or went. `exit_codes` is by child pid."""
        before, looked_at = set(self._live), seconds_since_boot()
        output_bytes, self._output_bytes = self._output_bytes, self._log.offered_bytes
        self._processes = {}
        for pid in self._tree.members() - set(ours):
            if (status := process_status(pid)) and status.running:
                line = os.fsdecode(read_kernel_file(f"/proc/{pid}/cmdline")).strip("\0")
                key, words = (pid, status.start_ticks), line.split("\0") if line else []
                self._processes[pid] = _Process(key, status.parent, words, status.forked)
        self._owners = self._find_owners(on_gpus)
        by_pid = {pid: program for (pid, _), program in self._owners.items()}
        # A GPU process that has just ended is not in the tree, but must not count as outside it.
        self._trainers.mark(by_pid, self.ended, set(filter(is_running, on_gpus)))
        gone = [self._live.pop(key) for key in self._live.keys() - self._owners.keys()]
        for program in self.live:
            program.last_seen = looked_at
        missed_at = seconds_since_boot()  # a program may have ended while we looked
        for program in gone:
            program.ended, program.events_bytes = missed_at, self._log.events_bytes()
            (self._ended_trainers if program.is_trainer else self._ended_others).append(program)
        for program in (*self.live, *gone):
            file = program.output
            if isinstance(file, OutputFile) and not self._output.copy(file, program in gone):
                program.output = False
        self._read_reports()
        for program in gone:
            if program.kind in WORKING_KINDS and not program.is_watched:
                if (last_lines := self._log.lines_since(output_bytes)) is None:
                    program.has_unread_output = True
                    continue
                program.ended_on_an_error = _cause_in(last_lines) != Reason.NONE
                # Its shell says so, or has just slept beside it: `train & sleep 1h; kill $!`.
                program.may_have_been_killed = bool(_TERMINATED.search(last_lines)) or any(
                    program_name(other.words) == "sleep"
                    and other.parent is program.parent
                    and other.last_seen > max(program.started, program.last_seen - _DYING_SECONDS)
                    for other in self._ended_others
                )
        for program in self.ended:
            if looked_at - program.last_seen < _PID_REUSE_SECONDS:
                program.exit_code = exit_codes.get(program.pid, program.exit_code)
        return before != self._live.keys()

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
            elif (
                process.key[0] in on_gpus
                and above.kind in WORKING_KINDS
                and kind_of(process.words) in WORKING_KINDS
                # A worker that its parent forked or spawned is no command of its own.
                and not (process.forked or "--multiprocessing-fork" in process.words)
            ):
                owners[process.key] = self._program(process, above)
                owners[process.key].is_part = True
            else:
                owners[process.key] = above
        return owners

    def _program(self, process: _Process, shell: Program | None) -> Program:
        pid, start_ticks = process.key
        if process.key not in self._live:
            parent = shell or self._owners.get(process.key)
            self._live[process.key] = Program(pid, start_ticks, parent=parent)
        program = self._live[process.key]
        program.is_orphan = process.parent == os.getpid()
        if process.words and process.words != program.words:  # an ending process shows none
            program.words, program.kind = process.words, kind_of(process.words)
            program.is_watched = process.key in self._watched
            if queues_a_ray_job(process.words):
                self.queued_ray_jobs += 1
        if program.kind in WORKING_KINDS and not program.output:
            others = {other: each.words for other, each in self._processes.items()}
            if (output := self._output.find(pid, others)) is not None:
                program.output = output
        return program

    def _read_reports(self) -> None:
        programs = {(p.pid, p.start_ticks): p for p in (*self.ended, *self.live)}
        for report in self.reports.new():
            self._apply_report(report, programs.get((report.pid, report.start_ticks)))
        for key in self._errors.keys() - self._owners.keys():
            error, program = self._errors.pop(key), programs.get(key)
            is_in_log = program and program.output
            is_trainer = program and program.is_trainer
            if program and is_trainer:
                program.error = error
            if not is_in_log and (is_trainer or _cause_in(error) == Reason.GPU_MEMORY):
                self._log.add_lines(error)

    def _apply_report(self, report: Report, program: Program | None) -> None:
        key = report.pid, report.start_ticks
        if report.what == "error":
            self._errors[key] = report.text
            self._dying.add(key)
            return
        if report.what == "start":
            self._watched.add(key)
        else:
            self._watched.discard(key)
        if report.what == "exit" and report.exit_code == 0:
            self._errors.pop(key, None)
        elif key in self._dying and report.text.endswith(b".py"):
            program = self._note_crash(report, program)
        self._dying.discard(key)
        if program:
            program.is_watched = report.what != "unwatched"
            program.exit_code = report.exit_code if report.what == "exit" else None

    def _note_crash(self, report: Report, program: Program | None) -> Program:
        """Record that an exception ended a Python script, whatever the polls saw of it."""
        if program is None:
            program = Program(report.pid, report.start_ticks, ended=seconds_since_boot())
            self._ended_others.append(program)
        was_seen_as_python = any(map(is_python, program.words[:1]))
        if program.kind in (Kind.SHELL, Kind.OTHER) and not was_seen_as_python:
            program.words = ["python", os.fsdecode(report.text)]
            program.kind = kind_of(program.words)
        program.crashed = program.kind in WORKING_KINDS
        last = self._last_crash
        if program.crashed and (not last or last.start_ticks <= program.start_ticks):
            self._last_crash = program
        return program


def _cause_in(lines: bytes) -> Reason:
    scanner = LogScanner()
    scanner.feed(lines)
    return scanner.diagnosis().kind
