"""Programs: those that start another command are followed, and the rest are only noted."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from ..expansion.variables import Assignment, assign
from ..files import find_file, read_file
from ..shell import Shell
from ..state import FAILED, Variable, new_process
from ..syntax.tokens import ASSIGNMENT
from ..unknown import doubt, plain, shown
from .machine import enter_batch_job, is_npu_probe

SHELLS = ("bash", "sh", "dash", "zsh")
_WRAPPER = re.compile(
    r"(env|nohup|time|timeout|nice|ionice|setsid|stdbuf|unbuffer|sudo|numactl|taskset|srun|salloc"
    r"|mpirun|mpiexec|torchrun|ray job submit|accelerate launch|nsys profile|enroot start"
    r"|(uv|conda|mamba|micromamba|poetry|pixi|pdm) run"
    r"|(apptainer|singularity|docker|podman) (exec|run))( |\Z)"
)
_PROGRAM = re.compile(r"python[\d.]*|ray|sbatch|(ba|da|z)?sh|[^=]*\.(sh|bash|slurm|sbatch|py)")
_SHEBANG = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
# Their values may look like a program, as in `uv run --with ray`.
_NAMING_OPTIONS = frozenset(
    ("-J", "--job-name", "-n", "--name", "-p", "--python", "--with", "--extra", "--group", "-u")
)
_CLEAN_OPTIONS = {
    "env": {"-i", "-", "--ignore-environment"},
    "apptainer": {"-e", "--cleanenv", "-C", "--containall"},
    "singularity": {"-e", "--cleanenv", "-C", "--containall"},
    "srun": {"--export=NONE"},
}


def program_of(word: str) -> str:
    return plain(word).rpartition("/")[2]


def run_program(shell: Shell, words: list[str]) -> None:
    name = program_of(words[0])
    wrapper = _wrapper_at(words, 0)
    start = _start_of_command(words, wrapper) if wrapper else None
    if name in SHELLS:
        _run_shell(shell, words)
    elif name == "sbatch":
        _submit(shell, words)
    elif name == "ssh":
        _run_remotely(shell, words)
    elif start:
        shell.record(words, starts_another=True)
        with shell.wrapped(wrapper):
            shell.child(partial(_run_wrapped, shell, words[:start], words[start:]))
    elif name.endswith((".sh", ".bash")) or _is_shell_script(shell, words[0]):
        _run_file(shell, words, 0)
    elif is_npu_probe(shell, words):
        shell.record(words)
        shell.state.status = FAILED
    else:
        with shell.wrapped(wrapper):
            shell.record(words)
        _end_unknown(shell, words)


def _end_unknown(shell: Shell, words: list[str]) -> None:
    state = shell.state
    if state.output is not None:
        state.write(doubt(state.stdin or "") or shell.because_of(words))
    state.stdin = None
    state.status = shell.because_of(words, "the success of")


def _wrapper_at(words: list[str], at: int) -> str:
    found = _WRAPPER.match(" ".join([program_of(words[at]), *words[at + 1 : at + 3]]))
    return found[1] if found else ""


def _start_of_command(words: list[str], wrapper: str) -> int | None:
    """Wrappers have too many options to list, so this looks for a program that it knows."""
    first = len(wrapper.split())
    if wrapper == "ray job submit" and "--" in words[:-1]:
        first = words.index("--") + 1
    for at in range(first, len(words)):
        if words[at] in ("-m", "--module"):
            break
        is_program = _PROGRAM.fullmatch(program_of(words[at])[-200:]) or _wrapper_at(words, at)
        is_value = words[at - 1] in _NAMING_OPTIONS or re.match(r"-|\w+=", words[at])
        if is_program and not is_value:
            return at
    return None


def _run_wrapped(shell: Shell, wrapper: list[str], words: list[str]) -> None:
    name, state = program_of(wrapper[0]), shell.state
    is_container = name in ("docker", "podman")
    if is_container or _CLEAN_OPTIONS.get(name, set()) & set(wrapper):
        passed = {each: state.get(each) for each in wrapper if is_container and each.isidentifier()}
        shell.state = new_process({}, state)
        shell.state.scopes[0].update({each: value for each, value in passed.items() if value})
    for option, word in pairwise(wrapper):
        if name == "env" and option in ("-u", "--unset"):
            shell.findings.unset.add(word)
            shell.state.put(word, Variable())
        else:
            _export_from(shell, option, word)
    shell.run_words(words, functions=False)


def _export_from(shell: Shell, option: str, word: str) -> None:
    """NAME=VALUE as `env`, --env and --export take it."""
    is_list = word.startswith("--export=") or option == "--export"
    word = word.removeprefix("--export=").removeprefix("--env=")
    for each in word.split(",") if is_list else [word]:
        if found := ASSIGNMENT.fullmatch(each):
            shell.state.put(found[1], Variable(flags=frozenset("x")))
            assign(shell, Assignment(found[1], found[4]))


def _is_shell_script(shell: Shell, name: str) -> bool:
    path = find_file(shell, name) if "/" in name else None
    try:
        with (path or Path()).open("rb") as file:
            return bool(_SHEBANG.search(file.readline(200)))
    except OSError:
        return False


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
    elif shell.state.stdin is not None:
        shell.record(words, starts_another=True)
        text, shell.state.stdin = shell.state.stdin, None
        _run_child(shell, text, None, ["bash", *words[at:]], options)
    else:
        shell.record(words)
        _end_unknown(shell, words)


def _run_file(
    shell: Shell, words: list[str], at: int, options: frozenset[str] = frozenset()
) -> None:
    shell.record(words, starts_another=True)
    if path := find_file(shell, words[at]):
        _run_child(shell, read_file(shell, path), path, [str(path), *words[at + 1 :]], options)
    else:
        shell.findings.unread.append(shown(words[at]))
        _end_unknown(shell, words)


def _run_child(
    shell: Shell, text: str, path: Path | None, words: list[str], options: frozenset[str]
) -> None:
    """A new shell sees only what is exported. The first word is its $0."""
    state = new_process(shell.state.exported(), shell.state)
    state.scopes[0]["0"] = Variable({0: words[0]})
    state = replace(state, arguments=words[1:], options=options)
    outer = shell.is_condition, shell.function_depth, shell.source_depth
    shell.is_condition, shell.function_depth, shell.source_depth = False, 0, 0
    shell.child(partial(shell.run_text, text, path), state)
    shell.is_condition, shell.function_depth, shell.source_depth = outer


def _submit(shell: Shell, words: list[str]) -> None:
    at = _start_of_command(words, "sbatch") or len(words)
    path = find_file(shell, words[at]) if words[at:] else None
    text = read_file(shell, path) if path else shell.state.stdin
    for option, word in pairwise(words):
        if option == "--wrap" or word.startswith("--wrap="):
            text = word.removeprefix("--wrap=")

    def job() -> None:
        enter_batch_job(shell, text or "", " ".join(words[:at]))
        for option, word in pairwise(words[:at]):
            _export_from(shell, option, word)
        _run_child(shell, text or "", path, [str(path or "bash"), *words[at + 1 :]], frozenset())

    shell.record(words, starts_another=True)
    if text is None:
        shell.findings.unread.append(shown(words[min(at, len(words) - 1)]))
    with shell.wrapped("sbatch"):
        shell.subshell(job)
    _end_unknown(shell, words)


def _run_remotely(shell: Shell, words: list[str]) -> None:
    at = 1
    while at < len(words) and words[at].startswith("-"):
        at += 2 if re.fullmatch("-[bcDEeFIiJLlmOopQRSWw]", words[at]) else 1
    text = " ".join(words[at + 1 :]) or shell.state.stdin or ""
    shell.record(words, starts_another=True)
    with shell.wrapped("ssh"):
        shell.subshell(partial(shell.run_text, text), new_process({}, shell.state))
    _end_unknown(shell, words)
