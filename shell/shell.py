"""What every part of the reader shares: the current state, the findings and the limits."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..protocols.secrets import hidden_words
from .changes import Change
from .paths import absolute
from .state import FAILED, Route, State, Variable, changed_texts, merge, unreachable
from .tokens import ShellError
from .trial.rule import Action, LaunchSigns
from .unknown import MARK, Truth, blamed, shown, skipped_mark, unknown, unset_names

MAX_STEPS = 100_000  # a step is one command, or a similar amount of work on text
MAX_VALUE_CHARACTERS = 2**21
MAX_DEPTH = 40  # of nested functions, substitutions and files
_SET_BY_BASH = re.compile(
    r"[$!_-]|S?RANDOM|(EPOCH)?SECONDS|EPOCHREALTIME|LINENO|PPID|E?UID|HOSTNAME|(HOST|MACH|OS)TYPE"
    r"|PIPESTATUS|FUNCNAME|SHLVL"
)
_FIX_SIMPLIFY = "give a simpler script, or the overrides themselves."


class Trial(NamedTuple):
    """Asks for a script to be read as a trial would run it: on this machine, with skips."""

    allow: Sequence[str] = ()
    is_walkthrough: bool = False  # a skipped command then succeeds and prints a placeholder


class Verdict(NamedTuple):
    """What a trial does with a command, and so with all that the command starts."""

    action: Action
    words: list[str]
    allow: str = ""  # the value of --allow that would run it


class Setting(NamedTuple):
    """The context in which a command runs."""

    wrappers: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()  # the wrappers' words that may affect the command
    verdict: Verdict | None = None  # that of an enclosing command, which then decides for this one
    is_background: bool = False
    is_on_signal: bool = False  # in a trap that a normal run never reaches


@dataclass(frozen=True)
class Call:
    """A program that the script may start."""

    words: list[str]
    variables: dict[str, str]  # its whole environment
    setting: Setting
    place: str
    starts_another: bool  # such as srun, whose command is a call of its own
    folder: str
    written: Mapping[str, str]  # as in State, like the next three
    route: Route
    stdin: str | None
    unlisted: str
    changes: int  # how many of Findings.changes came before this call


@dataclass
class Findings:
    """What was seen on any path through a script."""

    calls: list[Call] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    forks: list[str] = field(default_factory=list)  # the condition's mark for each bit of a Route
    patterns: dict[str, str] = field(default_factory=dict)  # a glob for each mark of a path
    obstacles: list[str] = field(default_factory=list)  # marks of what kept a file from being read
    files: dict[Path, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # scripts that it calls, which are not here
    last_exit: str = ""  # the line and file of the latest exit with a failure
    demanded: list[str] = field(default_factory=list)  # unset variables tested before that exit
    assigned: set[str] = field(default_factory=set)  # names of variables
    values: set[tuple[str, str]] = field(default_factory=set)  # each assigned name and text
    unset: set[str] = field(default_factory=set)
    from_slurm: set[str] = field(default_factory=set)
    slurm_variables: dict[str, str] = field(default_factory=dict)  # from the #SBATCH lines
    only_words: list[str] | None = None  # if the file holds overrides and no command
    reads_arguments: bool = False
    steps: float = 0

    def spelled(self, word: str) -> str:
        """Replace each unknown path in a word by its glob pattern, where it has one."""
        return MARK.sub(lambda found: self.patterns.get(found[0], found[0]), word)

    def parting(self, one: Route, other: Route) -> str:
        """Give the mark of a skipped command that decides between two paths, or else ""."""
        fork = one.parting(other)
        return "" if fork is None else self.forks[fork]


class Shell(ABC):
    """A simulated shell that runs nothing. `Interpreter` adds the control flow."""

    def __init__(self, state: State, file: Path, signs: LaunchSigns, trial: Trial | None) -> None:
        self.state, self.signs, self.trial = state, signs, trial
        self.script = self.file = file
        self.line = 0
        self.findings = Findings()
        self.jumps: list[tuple[str, int, State]] = []  # paths that left by exit, return, ...
        self.setting = Setting()
        self.traps: list[tuple[str, bool]] = []  # each trap's code, and whether it runs at exit
        self.open_scripts = [file]
        self.is_condition = False
        self.is_in_and_list = False  # this command stands before &&, outside any condition
        self.stop_mark = ""  # the mark of a skipped command at which `set -e` may end this process
        self.is_batch_job = False
        self.last_fork_mark = ""
        self.tested_unset: list[str] = []
        self.tested_files: set[str] = set()
        self.open_files: list[str] = []  # the files that `exec` opened for writing
        self.open_inputs: list[str] = []  # marks for the inputs of descriptors other than 0
        self.pipes: dict[str, str] = {}  # the output of each <(COMMAND), by its made-up name
        self.last_pipe_mark = self.last_job_mark = ""  # if a skipped command gave the status
        self.captures = 0
        self.function_depth = self.source_depth = self.loop_depth = 0
        self._depth = 0

    @abstractmethod
    def run_text(self, text: str, file: Path | None = None) -> None:
        """Follow commands in this shell: those of `file`, or else text at the current line."""

    @abstractmethod
    def run_words(self, words: list[str], functions: bool = True) -> None:
        """Follow one command, whose words are expanded."""

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.file.name}"

    @property
    def is_walkthrough(self) -> bool:
        return bool(self.trial and self.trial.is_walkthrough)

    def path_of(self, name: str) -> str:
        self.spend(1 + len(self.findings.changes) / 10)
        return absolute(self.state.text("PWD"), self.findings.spelled(name))

    def depends_on(self, what: str) -> str:
        """Make a mark for a value that depends on `what`, at the current line."""
        return unknown(f"depends on {what} ({self.place})")

    def depends_on_command(self, words: Sequence[str], what: str = "the output of") -> str:
        text = " ".join(" ".join(hidden_words(shown(word[:2000]) for word in words[:9])).split())
        return self.depends_on(f"{what} `{text[:50]}{'...' if text[50:] else ''}`")

    def variable(self, name: str) -> Variable | None:
        if name == "BASH_SOURCE":
            return Variable({0: str(self.file)})
        found = self.state.get(name)
        is_slurm_variable = self.is_batch_job and name.startswith("SLURM")
        if _SET_BY_BASH.fullmatch(name) or (found is None and name.startswith("BASH")):
            causes = (self.last_pipe_mark, str(self.state.status)) if name == "PIPESTATUS" else ()
            return Variable().forgotten(blamed(self.depends_on(f"${name}"), *causes))
        if found is None and is_slurm_variable:
            reason = f"depends on ${name}, which Slurm sets (export {name}=VALUE first)"
            return Variable().forgotten(unknown(reason))
        return found

    def set_truth(self, truth: Truth) -> None:
        """Set the status. It is not State's method, since computing `truth` may replace that."""
        self.state.status = truth if isinstance(truth, str) else int(not truth)

    def assume(self, sentence: str) -> None:
        self.findings.assumptions.append(f"{sentence}.")

    def record(self, words: list[str], starts_another: bool = False) -> None:
        state = self.state
        variables = state.exported()
        self.spend(len(variables) / 50 + len(words) / 20, sum(map(len, words)))
        call = Call(
            *(words, variables, self.setting, self.place, starts_another, state.text("PWD")),
            *(state.written, state.route, state.stdin, state.unlisted, len(self.findings.changes)),
        )
        self.findings.calls.append(call)

    def note_tested(self, *texts: str) -> None:
        self.tested_unset += unset_names("".join(texts))

    def spend(self, steps: float = 1, characters: int = 0) -> None:
        self.findings.steps += steps + characters / 500
        if characters > MAX_VALUE_CHARACTERS:
            raise ShellError(
                f"expands to more than {MAX_VALUE_CHARACTERS >> 20} MiB", fix=_FIX_SIMPLIFY
            )
        if self.findings.steps > MAX_STEPS:
            raise ShellError(f"takes more than {MAX_STEPS:,} steps to read", fix=_FIX_SIMPLIFY)

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ShellError("nests too deeply", fix=_FIX_SIMPLIFY)
        file, line = self.file, self.line
        yield
        self.file, self.line = file, line
        self._depth -= 1

    @contextmanager
    def within(self, setting: Setting) -> Iterator[None]:
        outer, self.setting = self.setting, setting
        yield
        self.setting = outer

    def wrapped(self, wrapper: str, *causes: str) -> AbstractContextManager[None]:
        outer = self.setting
        wrappers = (*outer.wrappers, wrapper) if wrapper else outer.wrappers
        return self.within(outer._replace(wrappers=wrappers, causes=outer.causes + causes))

    @contextmanager
    def scope(self) -> Iterator[None]:
        depth = len(self.state.scopes)
        self.state.scopes.append({})
        yield
        del self.state.scopes[depth:]

    @contextmanager
    def loop(self) -> Iterator[None]:
        self.loop_depth += 1
        with self.landing("break"):
            yield
        self.loop_depth -= 1

    def snapshot(self) -> State:
        self.spend((sum(map(len, self.state.scopes)) + len(self.state.functions)) / 100)
        return self.state.copy()

    def merged(self, first: State, second: State, mark: str = "") -> State:
        if first.is_reached and second.is_reached:
            texts = changed_texts(first, second)
            self.spend(len(texts) / 10 + sum(map(len, texts)) / 500)
        # The routes tell which skipped command split these paths. It may not be the last fork.
        mark = self.findings.parting(first.route, second.route) or mark
        latest = "" if skipped_mark(self.last_fork_mark) else self.last_fork_mark
        return merge(first, second, mark or latest or self.depends_on("a branch"))

    def fork(self, truth: Truth) -> tuple[State, State]:
        """Split the state into the paths on which `truth` holds and fails, each with its status."""
        if isinstance(truth, bool) or not self.state.is_reached:
            return (self.state, unreachable()) if truth else (unreachable(), self.state)
        self.last_fork_mark = truth
        yes, no = self.state, self.snapshot()
        yes.status, no.status = 0, FAILED
        if skipped_mark(truth):
            bit = 1 << len(self.findings.forks)
            self.findings.forks.append(truth)
            yes.route, no.route = yes.route.joined(Route(yes=bit)), no.route.joined(Route(no=bit))
        return yes, no

    def jump(self, kind: str, levels: int = 1) -> None:
        self.jumps.append((kind, levels, self.state))
        self.state = unreachable()

    def exit(self) -> None:
        if self.state.succeeded() is False:
            self.findings.last_exit = self.place
            self.findings.demanded = self.tested_unset
        self.jump("exit")

    @contextmanager
    def landing(self, *kinds: str) -> Iterator[None]:
        """Catch the paths that leave the block by one of these jumps, and resume them after it."""
        start, depth = len(self.jumps), len(self.state.scopes)
        yield
        jumps, self.jumps[start:] = self.jumps[start:], []
        for kind, levels, state in jumps:
            if kind in kinds and levels == 1:
                del state.scopes[depth:]
                self.state = self.merged(self.state, state)
            else:  # each loop that it leaves takes one level
                left_a_loop = "break" in kinds and kind in ("break", "continue")
                self.jumps.append((kind, max(1, levels - 1) if left_a_loop else levels, state))

    def subshell(self, action: Callable[[], object], state: State | None = None) -> State:
        """Follow a child process and return its last state. Only its file writes outlast it."""
        outer, traps, start = self.state, self.traps, len(self.jumps)
        self.state, self.traps = state or self.snapshot(), []
        stop_mark, self.stop_mark = self.stop_mark, ""
        with self.deeper(), self.landing("exit", "return", "break", "continue"):
            action()
        for trap, is_at_exit in self.traps if self.state.is_reached else []:
            self._follow_trap(trap, is_at_exit)
        end, self.state, self.traps = self.state, outer, traps
        del self.jumps[start:]
        if self.stop_mark and end.succeeded() is not False:
            end.status = self.stop_mark
        self.stop_mark = stop_mark
        if end.is_reached:
            outer.written, outer.route = end.written, end.route
        else:
            end.status = end.output = self.depends_on("a loop without an end")
        return end

    def _follow_trap(self, text: str, is_at_exit: bool) -> None:
        written = self.state.written
        is_on_signal = self.setting.is_on_signal or not is_at_exit
        with self.deeper(), self.within(self.setting._replace(is_on_signal=is_on_signal)):
            output = self.subshell(partial(self.run_text, text)).output
        if not is_at_exit:
            self.state.written = written
        elif output != self.state.output:
            self.state.write(blamed(self.depends_on("a trap"), output or ""))

    def child(self, action: Callable[[], object], state: State | None = None) -> None:
        """Follow a child process that shares this shell's input and output."""
        end = self.subshell(action, state)
        self.state.status, self.state.stdin = end.status, end.stdin
        if self.state.output is not None:
            self.state.output = end.output

    def capture(self, text: str) -> str:
        """Follow a command substitution: return its output, and set the status."""
        child = self.snapshot()
        child.output, child.options = "", child.options - {"e"}
        end = self.subshell(lambda: self.run_text(text), child)
        self.state.status = end.status
        self.captures += 1
        return end.output or ""
