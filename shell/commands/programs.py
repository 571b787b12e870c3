"""Follow the programs that start another command, and record all other programs."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path

from ..files import file_mark, find_script
from ..shell import Shell
from ..state import FAILED, Variable, new_process
from ..trial.effects import found_by
from ..trial.rule import SHELL_SHEBANG, Action
from ..trial.words import SHELLS
from ..trial.wrappers import Wrapped, unwrap
from ..unknown import LOOSE, MARK, blamed, mark_in, plain, shown
from .machine import enter_batch_job, is_npu_probe
from .outcomes import (
    as_run,
    end_unknown,
    forget_written_since,
    note_changes,
    start_of_code,
    verdict_on,
)
from .wrappers import commands_of_xargs, enter_wrapper, export_from

# A trial never starts these wrappers. Their options are not parsed: the command is searched for.
_OTHER_WRAPPER = re.compile(
    r"(sudo|salloc|mpirun|mpiexec|torchrun|accelerate launch|enroot start|parallel"
    r"|(docker|podman) (exec|run))( |\Z)"
)
_PROGRAM = re.compile(
    r"python[\d.]*|ray|sbatch|(ba|da|z)?sh|[^=]*\.(sh|bash|slurm|sbatch|py)"
    r"|apt(-get)?|chmod|chown|cp|ln|mkdir|mv|p?kill|rm|sed"
)
# The value of these options may look like a program, as in `sbatch -J ray`.
_NAMING_OPTIONS = ("-J", "--job-name", "-n", "--name", "-p", "-u")


def program_of(word: str) -> str:
    return plain(word).rpartition("/")[2]


def run_program(shell: Shell, words: list[str]) -> None:
    """Judge a program and follow it. Its verdict also applies to all that it starts."""
    verdict = None if shell.setting.verdict else verdict_on(shell, _without_options(words))
    if not verdict or verdict.action is Action.SCRIPT:
        _follow(shell, words)
        return
    with shell.within(shell.setting._replace(verdict=verdict)):
        if shell.trial and verdict.action is Action.SKIP:
            # A trial skips it, so its effects must not count, even where the reader knows them.
            before = shell.state.written
            shell.subshell(partial(_follow, shell, words), replace(shell.snapshot(), output=None))
            forget_written_since(shell, words, before)
            end_unknown(shell, words)
        else:
            _follow(shell, words)


def _follow(shell: Shell, words: list[str]) -> None:
    name = program_of(shell.findings.spelled(words[0]))
    wrapped = _unwrapped([shell.findings.spelled(plain(words[0])), *words[1:]])
    if name in SHELLS:
        _run_shell(shell, words)
    elif name == "sbatch":
        _submit(shell, words)
    elif name == "ssh":
        _run_remotely(shell, words)
    elif name == "find":
        _find(shell, words)
    elif wrapped:
        shell.record(words, starts_another=True)
        shell.child(partial(_run_wrapped, shell, wrapped))
    elif name.endswith((".sh", ".bash")) or (
        "/" in words[0] and SHELL_SHEBANG.match(start_of_code(shell, words[0]))
    ):
        _run_file(shell, words, 0)
    elif is_npu_probe(shell, words):
        shell.record(words)
        shell.state.status = FAILED
    else:
        with shell.wrapped(_other_wrapper_at(words, 0)):
            _run_unknown(shell, words)


def _run_unknown(shell: Shell, words: list[str]) -> None:
    shell.record(words)
    note_changes(shell, words)
    end_unknown(shell, words)


def _unwrapped(words: list[str]) -> Wrapped | None:
    wrapped = unwrap(words)
    if wrapped and LOOSE in wrapped.command[0] and MARK.match(wrapped.command[0]):  # as $OPTIONS is
        at = _start_of_command(wrapped.command, 1) or 0
        prefix, command = wrapped.prefix + wrapped.command[:at], wrapped.command[at:]
        return replace(wrapped, prefix=prefix, command=command)
    name = _other_wrapper_at(words, 0)
    if not name or not (start := _start_of_command(words, len(name.split()))):
        return wrapped
    return Wrapped(name, words[:start], [], {}, words[start:])


def _without_options(words: list[str]) -> list[str]:
    """Remove the unknown options of wrappers, as in `srun $OPTIONS python3`."""
    exact = unwrap([plain(words[0]), *words[1:]])
    wrapped = exact and _unwrapped([plain(words[0]), *words[1:]])
    if not (exact and wrapped) or exact.prefix + exact.command != words:
        return words
    return exact.prefix + _without_options(wrapped.command)


def _other_wrapper_at(words: list[str], at: int) -> str:
    found = _OTHER_WRAPPER.match(" ".join([program_of(words[at]), *words[at + 1 : at + 2]]))
    return found[1] if found else ""


def _start_of_command(words: list[str], first: int) -> int | None:
    for at in range(first, len(words)):
        if words[at] in ("-m", "--module"):
            break
        is_program = _PROGRAM.fullmatch(program_of(words[at])[-200:])
        is_wrapper = _other_wrapper_at(words, at) or unwrap(words[at : at + 50])
        is_value = words[at - 1] in _NAMING_OPTIONS or re.match(r"-|\w+=", words[at])
        if (is_program or is_wrapper) and not is_value:
            return at
    return None


def _run_wrapped(shell: Shell, wrapped: Wrapped) -> None:
    causes = enter_wrapper(shell, wrapped)
    commands = [wrapped.command]
    if wrapped.name == "xargs":
        commands, shell.state.status = commands_of_xargs(shell, wrapped), 0
    elif wrapped.name == "parallel":
        mark = blamed(shell.depends_on("the input of `parallel`"), shell.state.stdin or "")
        own = takewhile(lambda word: not word.startswith(":::"), wrapped.command)
        commands = [[*(re.sub(r"\{[\d./#%]*\}", mark, word) for word in own), mark + LOOSE]]
    name = f"{wrapped.name} with these options" if wrapped.is_hidden else wrapped.name
    with shell.wrapped(name, *causes):
        for words in commands:
            shell.child(partial(shell.run_words, words, functions=False))


def _find(shell: Shell, words: list[str]) -> None:
    """Follow `find`. Its output gets a glob pattern, so that `rm $(find ...)` is understood."""
    patterns = found_by(as_run(shell, words))
    actions = [at for at, word in enumerate(words) if re.fullmatch("-(exec|ok)(dir)?", word)]
    if not actions:
        before = len(shell.state.output or "")
        _run_unknown(shell, words)
        mark = mark_in((shell.state.output or "")[before:])
        if mark and len(patterns) == 1:
            shell.findings.patterns.setdefault(mark, patterns[0])
        return
    shell.record(words, starts_another=True)
    for at in actions:
        command = list(takewhile(lambda word: word not in (";", "+"), words[at + 1 :]))
        for number, pattern in enumerate(patterns if command else []):
            mark = shell.depends_on_command([str(number), pattern[-40:]], "the files of `find`")
            shell.findings.patterns[mark] = pattern
            filled = [word.replace("{}", mark) for word in command]
            with shell.wrapped("find"):
                shell.subshell(partial(shell.run_words, filled, functions=False))
    end_unknown(shell, words)


def _run_shell(shell: Shell, words: list[str]) -> None:
    at, letters = 1, ""
    while at < len(words) and words[at].startswith(("-", "+")):
        letters += "" if words[at].startswith("--") else words[at]
        at += 2 if re.fullmatch(r"[-+]\w*[oO]", words[at]) else 1
    options = frozenset(letters) & {"e", "a", "f"}
    if "c" in letters and words[at:]:
        shell.record(words, starts_another=True)
        with shell.wrapped("bash -c"):
            _run_child(shell, words[at], None, words[at + 1 :] or ["bash"], options)
    elif words[at:] and "s" not in letters:
        _run_file(shell, words, at, options)
    elif shell.state.stdin is not None and not MARK.match(shell.state.stdin):
        shell.record(words, starts_another=True)
        text, shell.state.stdin = shell.state.stdin, None
        _run_child(shell, text, None, ["bash", *words[at:]], options)
    else:
        shell.findings.obstacles.append(mark_in(shell.state.stdin or ""))
        _run_unknown(shell, words)


def _run_file(
    shell: Shell, words: list[str], at: int, options: frozenset[str] = frozenset()
) -> None:
    shell.record(words, starts_another=True)
    script = find_script(shell, words[at])
    if script and shell.setting.is_on_signal and script[1] in shell.open_scripts:
        end_unknown(shell, words)  # the script restarts itself on a signal
    elif script:
        _run_child(shell, *script, [str(script[1]), *words[at + 1 :]], options)
    else:
        changed = file_mark(shell, words[at])
        shell.findings.unread.append(shown(words[at]))
        shell.findings.obstacles.append(changed)
        note_changes(shell, words[at:])
        end_unknown(shell, [*words, changed] if changed else words)


def _run_child(
    shell: Shell, text: str, path: Path | None, words: list[str], options: frozenset[str]
) -> None:
    """Follow a new shell, which sees only exported variables. The first word is its $0."""
    state = new_process(shell.state.exported(), shell.state)
    state.scopes[0]["0"] = Variable({0: words[0]})
    state = replace(state, arguments=words[1:], options=options)
    outer = shell.is_condition, shell.function_depth, shell.source_depth
    shell.is_condition, shell.function_depth, shell.source_depth = False, 0, 0
    shell.open_scripts.append(path or shell.file)
    shell.child(partial(shell.run_text, text, path), state)
    shell.open_scripts.pop()
    shell.is_condition, shell.function_depth, shell.source_depth = outer


def _submit(shell: Shell, words: list[str]) -> None:
    at = _start_of_command(words, 1) or len(words)
    script = find_script(shell, words[at]) if words[at:] else None
    text, path = script or (shell.state.stdin, None)
    is_batch_job = shell.is_batch_job
    for option, word in pairwise(words):
        if option == "--wrap" or word.startswith("--wrap="):
            text = word.removeprefix("--wrap=")

    def job() -> None:
        enter_batch_job(shell, text or "", words[:at])
        for option, word in pairwise(words[:at]):
            export_from(shell, option, word)
        _run_child(shell, text or "", path, [str(path or "bash"), *words[at + 1 :]], frozenset())

    shell.record(words, starts_another=True)
    if text is None:
        shell.findings.unread.append(shown(words[min(at, len(words) - 1)]))
    if not (is_batch_job and path in shell.open_scripts):  # a job may resubmit itself
        with shell.wrapped("sbatch"):
            shell.subshell(job)
    shell.is_batch_job = is_batch_job
    end_unknown(shell, words)


def _run_remotely(shell: Shell, words: list[str]) -> None:
    at = 1
    while at < len(words) and words[at].startswith("-"):
        at += 2 if re.fullmatch("-[bcDEeFIiJLlmOopQRSWw]", words[at]) else 1
    text = " ".join(words[at + 1 :]) or shell.state.stdin or ""
    shell.record(words, starts_another=True)
    with shell.wrapped("ssh"):
        shell.subshell(partial(shell.run_text, text), new_process({}, shell.state))
    end_unknown(shell, words)
