"""Follow a script's commands along every path that it may take, and run none of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..protocols.errors import InputError, Problem
from .commands.machine import enter_batch_job
from .commands.simple import redirected, run_simple, run_words
from .expansion.patterns import matches
from .expansion.variables import Assignment, assign
from .expansion.words import arithmetic, fields, pattern_of, text_of
from .files import read_file
from .shell import Findings, Shell, Trial
from .state import Function, State, Variable, new_process, unreachable
from .syntax_tree import Command, parse
from .tokens import ShellError
from .trial.rule import LaunchSigns
from .unknown import LOOSE, Truth, either, mark_in, negated, plain, skipped_mark

MAX_EXACT_ROUNDS = 300  # what a while loop changes in later rounds is unknown
_MAX_MERGED_ROUNDS = 12


def read_shell_script(
    path: Path,
    environment: Mapping[str, str],
    arguments: Sequence[str],
    signs: LaunchSigns,
    steps: float,
    trial: Trial | None,
) -> Findings:
    """Follow `bash PATH ARGUMENTS`. `steps` is the work that earlier readings have spent."""
    state = new_process(environment, State([{"PWD": Variable({0: str(Path.cwd())})}]))
    state.scopes[0]["0"] = Variable({0: str(path.absolute())})
    state.arguments = list(arguments)
    shell = Interpreter(state, path.absolute(), signs, trial)
    shell.findings.steps = steps
    text = read_file(shell, path)
    try:
        commands = parse(text, 1).parts
        words = [word for command in commands for word in command.words or [""]]
        if signs.are_overrides(words):
            shell.findings.only_words = [each for word in words for each in fields(shell, word)]
        else:
            shell.findings.slurm_variables = enter_batch_job(shell, text)
            shell.subshell(lambda: shell.run_text(text, shell.script))
    except (ShellError, RecursionError) as error:
        fault = error if isinstance(error, ShellError) else ShellError("nests too deeply")
        file = path if shell.file == shell.script else shell.file
        place = f"{file}, line {fault.line or shell.line or 1}"
        raise InputError(Problem(place, f"{fault.cause}.", fault.fix)) from None
    return shell.findings


class Interpreter(Shell):
    """The shell's control flow. An unknown condition takes both paths, which then merge."""

    def run_text(self, text: str, file: Path | None = None) -> None:
        with self.deeper():
            self.spend(len(text) / 50)
            if file:
                self.file, self.line = file, 1
            self.run(parse(text, self.line))

    def run_words(self, words: list[str], functions: bool = True) -> None:
        bodies = self.state.functions.get(plain(words[0])) if functions else None
        if not bodies:
            run_words(self, words)
            return
        start, end = self.state, unreachable()
        for function in sorted(bodies, key=lambda each: each.body.line):
            self.state = start.copy()
            self._call(function, words[1:])
            end = self.merged(end, self.state, function.chosen_by)
        self.state = end

    def _call(self, function: Function, arguments: list[str]) -> None:
        outer, self.state.arguments = self.state.arguments, arguments
        self.function_depth += 1
        with self.deeper(), self.scope(), self.landing("return"):
            self.file = function.file
            self.run(function.body)
        self.function_depth -= 1
        self.state.arguments = outer

    def run(self, command: Command) -> None:
        if not self.state.is_reached:
            return
        self.line = command.line or self.line
        self.spend()
        if command.kind == "simple":
            run_simple(self, command)
        else:
            with redirected(self, command.redirections):
                self._compound(command)
        # Apply `set -e`: exit after a failure, and otherwise assume that the command succeeded.
        stops_at_error = "e" in self.state.options and not self.is_condition
        if stops_at_error and command.kind in ("simple", "pipeline", "subshell"):
            if self.state.succeeded() is False:
                self.exit()
            else:
                self.stop_mark = skipped_mark(self.stop_mark, str(self.state.status))
                self.state.status = 0

    def _compound(self, command: Command) -> None:
        parts = command.parts
        match command.kind:
            case "sequence":
                self.state.status = self.state.status if parts else 0
                for part in parts:
                    self.run(part)
            case "function":
                function = Function(parts[0], self.file)
                self.state.functions[command.words[0]] = frozenset([function])
                self.state.status = 0
            case "subshell":
                self.child(partial(self.run, parts[0]))
            case "background":
                with self.within(self.setting._replace(is_background=True)):
                    self.child(partial(self.run, parts[0]))
                self.last_job_mark = skipped_mark(str(self.state.status), self.last_job_mark)
                self.state.status = 0
            case "pipeline":
                self._pipeline(parts)
            case "not":
                self.set_truth(negated(self._test(parts[0])))
            case "&&":
                self._branch(parts[0], parts[1], None)
            case "||":
                self._branch(parts[0], None, parts[1])
            case "if":
                self._branch(*parts)
            case "case":
                self._case(text_of(self, command.words[0]), parts)
            case "while" | "until":
                sense = negated if command.kind == "until" else either
                self._loop(lambda: sense(self._test(parts[0])), partial(self._round, parts[1]))
            case _:
                self._for(command)

    def _test(self, condition: Command, is_before_and: bool = False) -> Truth:
        before, self.is_condition = self.is_condition, True
        was_in_chain = self.is_in_and_list
        self.is_in_and_list = is_before_and and (was_in_chain or not before)
        self.tested_unset = self.tested_unset if before else []
        self.run(condition)
        self.is_condition, self.is_in_and_list = before, was_in_chain
        return self.state.succeeded()

    def _branch(self, condition: Command, then: Command | None, other: Command | None) -> None:
        truth, ends = self._test(condition, is_before_and=other is None), []
        for state, command in zip(self.fork(truth), (then, other), strict=True):
            self.state = state
            if command:
                self.run(command)
            ends.append(self.state)
        self.state = self.merged(ends[0], ends[1], mark_in(str(truth)))

    def _pipeline(self, stages: list[Command]) -> None:
        text, truths = self.state.stdin, []
        for stage in stages:
            child = replace(self.snapshot(), stdin=text, output="")
            end = self.subshell(partial(self.run, stage), child)
            text = end.output
            truths.append(end.succeeded())
        self.state.write(text or "")
        self.state.status = end.status
        self.last_pipe_mark = skipped_mark(*map(str, truths))
        if "pipefail" in self.state.options and truths[-1] is not False:
            self.set_truth(negated(either(*map(negated, truths))))

    def _case(self, subject: str, items: list[Command]) -> None:
        self.tested_unset = []
        self.note_tested(subject)
        untried, falling, done, mark = self.state, unreachable(), unreachable(), ""
        for item in items:
            self.state = untried
            truth: Truth = False
            if untried.is_reached:
                patterns = (pattern_of(self, word) for word in item.words[:-1])
                truth = either(*(matches(self, plain(subject), each) for each in patterns))
            mark = mark_in(mark, str(truth))
            chosen, untried = self.fork(truth)
            self.state, falling = self.merged(chosen, falling, mark), unreachable()
            self.run(item.parts[0])
            if item.words[-1] == ";&":
                falling = self.state
            elif item.words[-1] == ";;&":
                untried = self.merged(untried, self.state, mark)
            else:
                done = self.merged(done, self.state, mark)
        if not (items and items[-1].words[-1] == ";;&"):
            untried.status = 0
        self.state = self.merged(self.merged(done, falling, mark), untried, mark)

    def _round(self, body: Command) -> None:
        with self.landing("continue"):
            self.run(body)

    def _loop(self, condition: Callable[[], Truth], body: Callable[[], None]) -> None:
        self.state.status = 0
        with self.loop():
            self._repeat(condition, body)

    def _repeat(self, condition: Callable[[], Truth], body: Callable[[], None]) -> None:
        """Follow a loop. If its number of rounds is unknown, merge rounds until none differs."""
        left, mark, merged_rounds = unreachable(), "", 0
        for count in range(MAX_EXACT_ROUNDS + _MAX_MERGED_ROUNDS + 3):
            start = self.snapshot()
            truth = condition()
            mark = mark_in(mark, str(truth))
            mark = mark or (self.depends_on("a long loop") if count >= MAX_EXACT_ROUNDS else "")
            self.state, leaving = self.fork(truth)
            leaving.status = start.status
            left = self.merged(left, leaving, mark)
            body()
            if not self.state.is_reached or merged_rounds > _MAX_MERGED_ROUNDS:
                break
            if mark:
                state = self.state = self.merged(start, self.state, mark)
                if merged_rounds == _MAX_MERGED_ROUNDS:
                    state.forget_all(mark)
                    state.arguments, state.stdin = [mark_in(mark, *state.arguments) + LOOSE], None
                    state.write(mark)
                merged_rounds += 1
                if self.state == start:
                    break
        self.state = left

    def _for(self, command: Command) -> None:
        name, body = command.words[0], command.parts[0]
        if name.startswith("(("):
            self._counted_for(name[2:-2].split(";"), body)
            return
        values = [value for word in command.words[1:] for value in fields(self, word)]
        if command.kind == "select":
            values = [self.depends_on("a choice from a menu") + LOOSE]

        def round_with(value: str) -> None:
            if self.state.is_reached:
                assign(self, Assignment(name, value))
                self._round(body)

        self.state.status = 0
        with self.loop():
            for value in values:
                if LOOSE in value:  # it stands for any number of words
                    self._repeat(partial(mark_in, value), partial(round_with, value))
                else:
                    round_with(value)

    def _counted_for(self, clauses: list[str], body: Command) -> None:
        if len(clauses) != 3:
            raise ShellError("is not valid bash")
        first, condition, step = clauses

        def goes_on() -> Truth:
            value = arithmetic(self, condition.strip() or "1")
            return mark_in(value) or plain(value) != "0"

        def one_round() -> None:
            self._round(body)
            if self.state.is_reached:
                arithmetic(self, step)

        arithmetic(self, first)
        self._loop(goes_on, one_round)
