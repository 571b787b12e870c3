"""The gate: it answers each request of a gated shell with the bash code to run."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ...frameworks.verl.launch_signs import ONLY_VALIDATES, VERL_SIGNS
from ...protocols.noted_secrets import SecretNotes
from ...shell.trial import effects, rule
from ...shell.trial.reading import TEXT_PROGRAMS
from ...shell.trial.rule import Action
from ...shell.trial.words import all_options, has_option, program_name
from ...shell.trial.wrappers import Wrapped, innermost, unwrap
from .files import Files, fix_for, quoted
from .launch import CopySwap, hooked_environment, interpreter_and_rest
from .orders import HOOK_ORDERS, RefusalError, TrialOrders
from .progress import Progress
from .shells import HOLD_DESCRIPTOR, LOG_DESCRIPTOR, Answer, Request, Shells
from .wrapped import Replacement, container_place, exported_by_srun, ray_report, replacement_of

_TAKE_A_PATTERN = ("awk", "egrep", "fgrep", "gawk", "grep", "jq", "sed", "yq")
_SKIPPED_OUTPUT = "RLVRAM_SKIPPED_"  # printed in a skipped program's place, to be found again
# Without these, Python and git would write caches into the user's folders.
_NO_CACHES = {"PYTHONDONTWRITEBYTECODE": "1", "GIT_OPTIONAL_LOCKS": "0"}
_BACKGROUND_LAG_SECONDS = 1  # a command that ends with & may ask after the one that follows it
_DO_NOTHING = "__rv_words=(builtin true) __rv_copy=/dev/null"


class Gate:
    """One trial's gate. A method `_on_KIND` answers each kind of request in gate.sh."""

    def __init__(self, orders: TrialOrders, hook_orders: Mapping[str, Any], folder: Path) -> None:
        self.progress = Progress(orders)
        self.files = Files(orders, folder)
        self.shells = Shells(folder)
        self._secrets = SecretNotes(Path(orders.skipped_file).parent)
        self._orders, self._hook_orders, self._folder = orders, hook_orders, folder
        self._pipes = count()
        self._ray_head: tuple[Request, Sequence[str]] | None = None  # the skipped `ray start`
        self._has_ray_head = threading.Event()

    def answer(self, request: Request) -> Answer:
        try:
            self._secrets.learn(map("=".join, request.environment.items()), request.words)
            yield from getattr(self, f"_on_{request.kind}")(request)
        except Exception as error:
            if not isinstance(error, RefusalError):
                traceback.print_exc()
                cause = f"rlvram could not follow {quoted(request.words)}: {error!r}."
                error = RefusalError(cause, "leave that command out of the script.")
            if self.progress.launch:  # verl has started, so the command can simply be skipped
                yield _DO_NOTHING
            else:
                self.progress.refuse(error)

    def _on_program_with_input(self, request: Request) -> Answer:
        for code in self._on_program(request, request.words[0]):
            yield f'{{ {code}\n}} <<<"$__rv_input"'

    def _on_file(self, request: Request) -> Answer:
        operator, name = request.words
        if operator == "<":
            name = self.files.to_read(request, name)
        elif not (operator == ">&" and re.fullmatch(r"\d+-?|-", name)):
            name = self.files.to_write(request, name, appends=operator in (">>", "&>>", "<>"))
        yield f"builtin printf %s {shlex.quote(name)}"

    def _on_paths(self, request: Request) -> Answer:
        """Point the operands of `cd` or a file test at the copies."""
        words = list(request.words)
        for at in range(1, len(words)):
            if words[0] in ("cd", "pushd") or re.fullmatch("-[defrswx]", words[at - 1]):
                words[at] = self.files.to_read(request, words[at])
        yield f"__rv_words=({shlex.join(words)})"

    def _on_begin(self, request: Request) -> Answer:
        yield self.shells.beginning(request)

    def _on_eval(self, request: Request) -> Answer:
        text = self.shells.text(" ".join(_operands(request)), request.file_number)
        yield f"__rv_words=(eval {shlex.quote(text)})"

    def _on_trap(self, request: Request) -> Answer:
        words = _operands(request)
        if len(words) < 2 or words[0] in ("-", "-p", "-l"):
            yield f"__rv_words=(trap {shlex.join(request.words)})"
            return
        # These two would fire between the gate's answer and the command that it chose.
        signals = [name for name in words[1:] if name.upper() not in ("DEBUG", "RETURN")]
        text = self.shells.text(words[0], request.file_number)
        yield f"__rv_words=(trap -- {shlex.join([text, *signals])})" if signals else _DO_NOTHING

    def _on_script(self, request: Request) -> Answer:
        name, text = request.words
        self.files.require_script(request, name, is_missing=False)
        yield f"__rv_copy={shlex.quote(str(self.shells.file(name, text, request.file_number)))}"

    def _on_missing(self, request: Request) -> Answer:
        self.files.require_script(request, request.words[0], is_missing=True)
        yield f"builtin echo {shlex.quote(request.words[0])}: No such file or directory >&2"

    def _on_wait(self, request: Request) -> Answer:
        """Once verl runs, wait only for verl: the `kill` that would end a server is skipped."""
        if self.progress.launch and self.progress.launch_ended.wait():
            yield f"builtin return {self.progress.launch_status if request.words else 0}"
        else:
            yield f"builtin wait {shlex.join(request.words)}"

    def _on_program(self, request: Request, stdin: str | None = None) -> Answer:
        """Run a program, start verl with it, or skip it."""
        output, *words = request.words if stdin is None else request.words[1:]
        if stdin is None and rule.takes_code_from_input(words):
            again = f'__rv_ask program_with_input "$__rv_input" {shlex.join(request.words)}'
            yield f"__rv_input=$(builtin command -p cat); {again}"
            return
        name = rule.code_file(innermost(words))
        found = "/" not in name and shutil.which(name, path=request.environment.get("PATH"))
        code = self.files.start_of(request, found or name, rule.CODE_CHARACTERS) or ""
        action = rule.judge(words, VERL_SIGNS, self._orders.allow, stdin, code)
        wrapped = unwrap(words)
        # Such a command can only be judged once its input is there, so its wrapper must start.
        reads_its_input = wrapped and (
            wrapped.name == "xargs" or rule.takes_code_from_input(innermost(words))
        )
        if action is Action.ALLOWED and rule.is_allowed(words, self._orders.allow):
            yield from self._allowed(request, output, words, code)
        elif wrapped and not wrapped.is_hidden and (action is not Action.SKIP or reads_its_input):
            yield self._wrapped(request, wrapped)
        elif action is Action.LAUNCH:
            yield from self._launch(request, words)
        elif action is Action.SCRIPT:
            shebang = re.match(r"#!.*sh +(-\w+)", code)
            words = ["bash", shebang[1], *words] if shebang else words
            yield shlex.join(self.shells.script(words, request.place))
        elif action is Action.READ:
            own = request.environment
            yield _with_environment(
                own, own | _NO_CACHES | {"BASH_ENV": ""}, self._reading(request, words)
            )
        elif program_name(innermost(words)[0]) == "sleep":
            yield self._sleep(words)
        else:
            yield self._skipped(request, output, words)

    def _reading(self, request: Request, words: list[str]) -> list[str]:
        program, *arguments = words
        name, files = program_name(program), self.files
        options, operands = all_options(arguments, "-p --suffix" if name == "mktemp" else "")
        if name == "tee":
            appends = has_option(options, "-a --append")
            copies = [files.to_write(request, each, appends) for each in operands]
            return [program, *(["-a"] if appends else []), *copies]
        if name == "ray" and operands:
            return ["echo", ray_report(operands[0], self._orders.nodes, self._orders.gpus)]
        if name == "scontrol" and operands == ["show", "hostnames", os.uname().nodename]:
            return ["echo", operands[-1]]  # there may be no Slurm here
        if name == "mktemp":
            kind = ["-d"] if has_option(options, "-d --directory") else []
            suffixes = [f"--suffix={value}" for option, value in options if option == "--suffix"]
            templates = [each.rpartition("/")[2] for each in operands]
            return [program, *kind, *suffixes, "-p", tempfile.mkdtemp(dir=self._folder), *templates]
        texts = (
            arguments if name in TEXT_PROGRAMS else operands[:1] if name in _TAKE_A_PATTERN else []
        )
        seen = [x if x in texts or x.isdigit() else files.to_read(request, x) for x in arguments]
        if name in ("realpath", "readlink") and seen != arguments:
            return [program, *(each for each in arguments if each not in ("-e", "-f")), "-m"]
        return [program, *seen]

    def _wrapped(self, request: Request, wrapped: Wrapped) -> str:
        """Replace a wrapper. Its command asks the gate again, with its new variables and folder."""

        def find(name: str) -> Path:
            return Path(request.folder, files.to_read(request, name))

        files, place, own = self.files, request.place, request.environment
        inherited, command = own, wrapped.command
        if wrapped.name == "ray job submit" and (head := self._where_ray_runs()):
            inherited, container = head
            if container and not place:
                again = self.shells.program([*container, *wrapped.prefix, *command], place)
                return f"{_with_environment(own, inherited, again)} 2>&{LOG_DESCRIPTOR}"
            inherited = own if container else inherited
        elif wrapped.name == "srun":
            inherited = exported_by_srun(wrapped, own)
        if wrapped.is_container:
            inside = container_place(wrapped, request.folder, own, self._orders.binds)
            with files.lock:
                files.places.append(inside)
                replacement, place = Replacement(inside.container), len(files.places) - 1
        else:
            is_allowed = rule.is_allowed(wrapped.prefix, self._orders.allow)
            if is_allowed and not self._orders.runs_allowed:
                self.progress.pass_over_allowed()
                is_allowed = False
            replacement = replacement_of(wrapped, inherited, find, is_allowed)
        for text in replacement.skipped:
            self.progress.record_skipped(text)
        words = [*replacement.words, *self.shells.program(command, place)]
        code = _with_environment(own, inherited | _NO_CACHES | replacement.variables, words)
        folder = shlex.quote(files.to_read(request, replacement.folder or "."))
        return f"(builtin cd -- {folder} && {code}) 2>&{LOG_DESCRIPTOR}"

    def _where_ray_runs(self) -> tuple[dict[str, str], list[str]] | None:
        """Find the variables and container of the script's Ray head, which its jobs inherit."""
        if "ray start" in self._orders.foreseen:
            self._has_ray_head.wait(5 * _BACKGROUND_LAG_SECONDS)
        if not self._ray_head:
            return None
        request, words = self._ray_head
        variables, container = dict(request.environment), list[str]()
        while wrapped := unwrap(words):
            if wrapped.name == "srun":
                variables = exported_by_srun(wrapped, variables)
            variables |= wrapped.variables
            container = wrapped.prefix if wrapped.is_container else container
            words = wrapped.command
        return variables, container

    def _skipped(self, request: Request, output: str, words: list[str]) -> str:
        """Skip a program. `output` says if its output is `shown`, `saved` or `used`."""
        number, (program, *arguments) = self.progress.note_skipped(words), innermost(words)
        if self.progress.launch:
            return "builtin true"
        self.files.note_skipped(request, words)
        if program_name(program) == "ray" and "--head" in arguments:
            self._ray_head = request, words
            self._has_ray_head.set()
        if effects.always_succeeds(words):
            return "builtin true"
        output = "shown" if effects.prints_nothing(words) else output
        is_foreseen = rule.is_allowed([program, *arguments], self._orders.foreseen)
        if (output == "used" or request.is_tested) and not is_foreseen:
            what = "output" if output == "used" else "status"
            cause = f"The script uses the {what} of {quoted(words)}, which a trial skips."
            raise RefusalError(cause, fix_for(words))
        return "builtin true" if output == "shown" else f"builtin echo {_SKIPPED_OUTPUT}{number}_"

    def _sleep(self, words: list[str]) -> str:
        """Skip a sleep, unless an allowed command needs the time. Once verl runs, wait for it."""
        progress = self.progress
        if self._orders.allow and self._orders.runs_allowed and not progress.launch:
            time.sleep(0 if progress.has_met_allowed else _BACKGROUND_LAG_SECONDS)
            if progress.allowed_running or progress.last_was_allowed:
                return f"builtin command -p env {shlex.join(innermost(words))}"
        progress.note_skipped(words)
        if progress.launch and progress.launch_ended.wait():
            return "__rv_naps=$((__rv_naps + 1)) __rv_patience=1"
        return "__rv_naps=$((__rv_naps + 1))"

    def _allowed(self, request: Request, output: str, words: list[str], own_code: str) -> Answer:
        """Run an allowed command, with the hook in case it starts verl out of the gate's sight."""
        if not self._orders.runs_allowed or (self._orders.inspector and self.progress.launch):
            self.progress.pass_over_allowed()
            yield "builtin true"
            return
        self.files.require_real_folder(request, quoted(words))
        self.files.make_named_folders(request, words, own_code)
        seen = [
            word
            if self.files.start_of(request, word, 0) is None
            else self.files.to_read(request, word)
            for word in words
        ]
        code = _with_environment(request.environment, self._hooked(request), seen)
        pipe = self._pipe()
        if not self._orders.has_launch:  # it may be verl, whose errors must count
            code += f" 2>&{LOG_DESCRIPTOR}" if output == "used" else f" >&{LOG_DESCRIPTOR} 2>&1"
        with self.progress.allowed_command():
            yield _reporting(code, pipe)
            pipe.read_text()

    def _launch(self, request: Request, words: list[str]) -> Answer:
        progress, only_validates = self.progress, any(map(ONLY_VALIDATES.fullmatch, words))
        with self.files.lock:
            code = None if progress.launch else self._launch_code(request, words)
            progress.launch = progress.launch or words
        if code:
            pipe = self._pipe()
            yield _reporting(f"{code} >&{LOG_DESCRIPTOR} 2>&1", pipe)
            progress.end_launch(pipe.read_text())
        elif progress.launch_ended.wait() and (progress.launch_status or only_validates):
            progress.note_skipped(words)  # the script tries again, or evaluates what it trained
            yield f"builtin return {progress.launch_status}"
        else:
            fix = "give rlvram a script with one launch."
            progress.refuse(RefusalError("The script starts verl more than once.", fix))

    def _launch_code(self, request: Request, words: list[str]) -> str:
        files = self.files
        files.require_real_folder(request, "verl")
        swap = CopySwap(files.copies, lambda name: files.path(request, name))
        python, rest = interpreter_and_rest(words)
        rest, environment = swap.arguments(rest), swap.variables(self._hooked(request))
        for text in (*rest, *(files.start_of(request, str(each)) or "" for each in swap.swapped)):
            if found := re.search(rf"{_SKIPPED_OUTPUT}(\d+)_", text):
                skipped = self.progress.skipped[int(found[1])]
                cause = f"verl would get the output of {quoted(skipped)}, which a trial skips."
                raise RefusalError(cause, fix_for(skipped))
        for word in rest:
            files.require_config(request, word.rpartition("=")[2])
        environment["RLVRAM_SCRIPT_STALE"] = json.dumps(files.stale())
        if self._orders.inspector:
            python = [*(python or ["python3"]), self._orders.inspector]
        return _with_environment(request.environment, environment, [*python, *rest])

    def _hooked(self, request: Request) -> dict[str, str]:
        own = request.environment | _NO_CACHES | {HOOK_ORDERS: json.dumps(self._hook_orders)}
        if (place := self.files.places[request.place]).container:
            own["RLVRAM_CONTAINER"] = json.dumps([place.container, place.folder, place.variables])
        return hooked_environment(own, self._hook_orders, self._orders.defaults)

    def _pipe(self) -> Path:
        pipe = self._folder / f"status-{next(self._pipes)}"
        os.mkfifo(pipe)
        return pipe


def _operands(request: Request) -> list[str]:
    return request.words[1:] if request.words[:1] == ["--"] else request.words


def _with_environment(old: Mapping[str, str], new: Mapping[str, str], words: Sequence[str]) -> str:
    """Build an `env` command with only the changes, to keep secrets off command lines."""
    unset = [word for name in old.keys() - new.keys() for word in ("-u", name)]
    changed = [f"{name}={value}" for name, value in new.items() if old.get(name) != value]
    return f"builtin command -p env {shlex.join([*unset, *changed, *words])}"


def _reporting(code: str, pipe: Path) -> str:
    """Make `code` write its status to the pipe. If the shell is killed, the pipe just closes."""
    run = f"{code} 197>&- {LOG_DESCRIPTOR}>&- {HOLD_DESCRIPTOR}>&- || __rv_ending=$?"
    report = f"{{ {run}; builtin echo $__rv_ending >&197; }} 197>{shlex.quote(str(pipe))}"
    return f"local __rv_ending=0; {report}; builtin return $__rv_ending"
