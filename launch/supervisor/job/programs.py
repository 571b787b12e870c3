"""Keep a list of the programs that a job starts, and find its trainers among them."""

import os
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ....monitors.process_tree import ProcessTree, process_status, read_kernel_file
from ....protocols.vocabulary import Reason
from ....results.logs.scanner import LogScanner
from ..output_relay import RelayedLog
from .endings import Report, Reports
from .error_output import ErrorOutput, OutputFile
from .kinds import Kind, kind_of, program_name, queues_a_ray_job, starts_ray_jobs

WORKING_KINDS = (Kind.VERL, Kind.REMOTE, Kind.OTHER)  # those that may be a trainer
_GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # open in a process that computes; NVML needs neither
_DRIVER_SECONDS = 10  # a program that ends sooner is not the one that Ray or srun works for
_PID_REUSE_SECONDS = 300  # until then, an exit code under its pid is the program's own
_MOST_ENDED_KEPT = 200  # of those that were no trainers
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

ProcessKey = tuple[int, int]  # pid and start ticks


class _Process(NamedTuple):
    key: ProcessKey
    parent: int
    words: list[str]


@dataclass(eq=False)
class Program:
    """A process with only shells above it, with all below it. Times are seconds since boot."""

    pid: int
    start_ticks: int
    words: list[str] = field(default_factory=list)
    kind: Kind = Kind.OTHER
    parent: "Program | None" = None  # the shell that it runs in, or the program that left it
    is_orphan: bool = False  # it is our own child
    last_seen: float = 0
    ended: float | None = None  # when it was first missed
    is_trainer: bool = False  # for a shell: one has run in it
    resident_mib: float = 0  # the most that was seen, if the host is the device
    is_watched: bool = False  # it is a Python that will report its exit
    exit_code: int | None = None
    output: OutputFile | bool = False  # where its errors go, or whether they come to us
    ended_on_an_error: bool = False  # by the last lines of the log

    @property
    def started(self) -> float:
        return self.start_ticks / _TICKS_PER_SECOND

    @property
    def name(self) -> str:
        return f"{program_name(self.words) or 'a program'} (pid {self.pid})"

    @property
    def ended_well(self) -> bool:
        """With no exit code, only an output that we read can vouch for it."""
        if self.ended is None or self.exit_code is not None:
            return self.exit_code == 0
        return not self.is_watched and bool(self.output) and not self.ended_on_an_error


class Programs:
    """What each look at the process tree, and each report of a Python, has shown so far."""

    def __init__(self, log: RelayedLog, on_host: bool) -> None:
        self._log, self._on_host = log, on_host
        self._tree = ProcessTree(os.getpid())
        self._output = ErrorOutput(log.write_end, log.add_lines)
        self.reports = Reports()
        self._live: dict[ProcessKey, Program] = {}
        self._ended_trainers: list[Program] = []
        self._ended_others: deque[Program] = deque(maxlen=_MOST_ENDED_KEPT)
        self._processes: dict[int, _Process] = {}
        self._owners: dict[ProcessKey, Program] = {}
        self._watched: set[ProcessKey] = set()
        self._errors: dict[ProcessKey, bytes] = {}  # each counts unless exit code 0 follows
        self._driver_lists_ours = False
        self.queued_ray_jobs = 0  # by `ray job submit --no-wait`, and not yet seen to start

    @property
    def live(self) -> list[Program]:
        return list(self._live.values())

    @property
    def ended(self) -> list[Program]:
        return [*self._ended_trainers, *self._ended_others]

    def words_of(self, pid: int) -> list[str]:
        return self._processes[pid].words

    def owner_of(self, pid: int) -> Program | None:
        process = self._processes.get(pid)
        return self._owners.get(process.key) if process else None

    def look(self, ours: Collection[int], on_gpus: set[int], exit_codes: dict[int, int]) -> bool:
        """Returns whether a program came or went. `exit_codes` are those of our own children."""
        before, looked_at = set(self._live), seconds_since_boot()
        self._processes = {p.key[0]: p for p in _processes(self._tree.members() - set(ours))}
        self._owners = self._find_owners()
        self._find_trainers(on_gpus)
        gone = [self._live.pop(key) for key in self._live.keys() - self._owners.keys()]
        for program in self.live:
            program.last_seen = looked_at
        for program in gone:
            program.ended = looked_at
            (self._ended_trainers if program.is_trainer else self._ended_others).append(program)
        for program in (*self.live, *gone):
            file = program.output
            if isinstance(file, OutputFile) and not self._output.copy(file, program in gone):
                program.output = False
        self._read_reports()
        for program in gone:
            if program.kind in WORKING_KINDS and program.output and not program.is_watched:
                program.ended_on_an_error = _cause_in(self._log.last_lines()) != Reason.NONE
        for program in self.ended:
            if looked_at - program.last_seen < _PID_REUSE_SECONDS:
                program.exit_code = exit_codes.get(program.pid, program.exit_code)
        return before != self._live.keys()

    def _find_owners(self) -> dict[ProcessKey, Program]:
        owners: dict[ProcessKey, Program] = {}
        # Parents come first, as they began first.
        for process in sorted(self._processes.values(), key=lambda process: process.key[::-1]):
            parent = self._processes.get(process.parent)
            above = owners.get(parent.key) if parent else None
            is_ray_job = parent is not None and starts_ray_jobs(parent.words)
            if is_ray_job and process.key not in self._live:
                self.queued_ray_jobs = max(0, self.queued_ray_jobs - 1)
            # A shell may since have become a program, by exec.
            stands_alone = is_ray_job or process.key in self._live
            if above and above.kind not in (Kind.SHELL, Kind.TOOL) and not stands_alone:
                owners[process.key] = above
            else:
                owners[process.key] = self._program(process, above)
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
            program.output = self._output.find(pid, others)
        return program

    def _find_trainers(self, on_gpus: set[int]) -> None:
        self._driver_lists_ours |= bool(on_gpus)
        working = [p for p in self._owners.values() if p.kind in WORKING_KINDS]
        found = {self.owner_of(pid) for pid in on_gpus}
        found |= {program for program in working if program.kind is Kind.VERL}
        if self._on_host:
            found |= self._largest_on_host()
        elif not self._driver_lists_ours:  # as in a container, where it lists other pids
            found |= {
                program
                for (pid, _), program in self._owners.items()
                if program.kind is Kind.OTHER and not program.is_trainer and _computes_on_a_gpu(pid)
            }
        works_elsewhere = None in found or any(p.kind is Kind.RAY for p in self.live)
        if works_elsewhere and all(p.kind is not Kind.VERL for p in (*working, *self.ended)):
            now = seconds_since_boot()
            found |= {program for program in working if now - program.started > _DRIVER_SECONDS}
        for program in found.intersection(working):
            _mark_as_trainer(program)

    def _largest_on_host(self) -> set[Program]:
        """Every program holds host memory, so a trainer is one that holds a good share of it."""
        resident_mib = dict.fromkeys(self._owners.values(), 0.0)
        for (pid, _), program in self._owners.items():
            pages = read_kernel_file(f"/proc/{pid}/statm").split()[1:2] or [b"0"]
            resident_mib[program] += int(pages[0]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        for program, mib in resident_mib.items():
            program.resident_mib = max(mib, program.resident_mib)
        working = [p for p in (*self.live, *self.ended) if p.kind in WORKING_KINDS]
        most_mib = max((program.resident_mib for program in working), default=0)
        for program in working:
            program.is_trainer &= program.kind is Kind.VERL or program.resident_mib >= most_mib / 2
        return {program for program in resident_mib if program.resident_mib >= most_mib / 2}

    def _read_reports(self) -> None:
        programs = {(p.pid, p.start_ticks): p for p in (*self.ended, *self.live)}
        for report in self.reports.new():
            self._take(report, programs.get((report.pid, report.start_ticks)))
        for key in self._errors.keys() - self._owners.keys():
            error, program = self._errors.pop(key), programs.get(key)
            is_in_log = program and program.output
            is_trainer = program and program.is_trainer
            if not is_in_log and (is_trainer or _cause_in(error) == Reason.GPU_MEMORY):
                self._log.add_lines(error)

    def _take(self, report: Report, program: Program | None) -> None:
        key = report.pid, report.start_ticks
        if report.what == "error":
            self._errors[key] = report.text
            return
        if report.what == "start":
            self._watched.add(key)
        else:
            self._watched.discard(key)
        if report.what == "exit" and report.exit_code == 0:
            self._errors.pop(key, None)
        if program:
            program.is_watched = report.what != "unwatched"
            program.exit_code = report.exit_code if report.what == "exit" else None


def seconds_since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _processes(pids: set[int]) -> Iterator[_Process]:
    for pid in pids:
        if (status := process_status(pid)) and status.running:
            line = os.fsdecode(read_kernel_file(f"/proc/{pid}/cmdline")).strip("\0")
            yield _Process(
                (pid, status.start_ticks), status.parent, line.split("\0") if line else []
            )


def _mark_as_trainer(program: Program) -> None:
    program.is_trainer = not queues_a_ray_job(program.words)
    shell = program.parent
    while shell and shell.kind is Kind.SHELL:
        shell.is_trainer, shell = True, shell.parent


def _computes_on_a_gpu(pid: int) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        return any(os.readlink(each) in _GPU_FILES for each in descriptors)  # noqa: PTH115
    return False


def _cause_in(lines: bytes) -> Reason:
    scanner = LogScanner()
    scanner.feed(lines)
    return scanner.diagnosis().kind
