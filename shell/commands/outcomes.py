"""Decide if a trial runs a program, and model the program's output, status and file changes."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..changes import change_of
from ..files import MAX_SCRIPT_CHARACTERS, file_mark, find_file
from ..shell import Shell, Verdict
from ..trial.effects import Effect, always_succeeds, installs
from ..trial.reading import TEXT_PROGRAMS
from ..trial.rule import CODE_CHARACTERS, Action, allow_words, code_file, judge
from ..trial.words import is_python, program_name, python_call
from ..trial.wrappers import innermost
from ..unknown import (
    LOOSE,
    MARK,
    UNKNOWN,
    blamed,
    mark_in,
    plain,
    shown,
    skipped,
    skipped_mark,
)

# These are builtins, or functions that an environment defines, so the gate never judges them.
_NOT_PROGRAMS = re.compile(
    r"(ulimit|umask|jobs|dirs|times|caller|compgen|complete|bind|help|kill -[0l]|module|ml"
    r"|deactivate|spack (un)?load|spack env|pyenv (de)?activate|pyenv shell)( |\Z)"
)
_ACTIVATES = re.compile(r"\S+ (activate|load) ")
_READ_FILES = "cat cut du find head jq ls md5sum readlink sha256sum sort stat tail wc yq"
_READ_FILES_AFTER_A_PATTERN = ("awk", "egrep", "grep", "sed")
_STAND_IN_OUTPUT = "RLVRAM_SKIPPED\n"  # what the gate prints in place of a skipped program
_READ_VARIABLES = ("env", "envsubst", "printenv")


def as_run(shell: Shell, words: list[str]) -> list[str]:
    """Give the words as the program gets them, with a glob pattern for each unknown path."""
    return [plain(shell.findings.spelled(word)).replace(LOOSE, "") for word in words]


def verdict_on(shell: Shell, words: list[str]) -> Verdict:
    given, words = words, as_run(shell, words)
    if _NOT_PROGRAMS.match(" ".join(words[:2])):
        return Verdict(Action.READ, words)
    inner = innermost(words)
    judged, stdin = words, shell.state.stdin
    if is_python(inner[0]):  # an unknown part of its code is taken to be a value
        judged = [MARK.sub("0", word) if at else word for at, word in enumerate(words)]
        stdin = stdin and MARK.sub("0", plain(stdin).replace(LOOSE, ""))
    allow = shell.trial.allow if shell.trial else ()
    code = start_of_code(shell, code_file(inner))
    names_python = any(is_python(word) or word == "-m" or word.endswith(".py") for word in inner)
    if not code and UNKNOWN in program_name(inner[0]) and inner[1:]:
        judged = [*words[: len(words) - len(inner)], "python3", *inner[1:]]
    elif not code and any(map(shell.signs.key.match, inner[1:])) and not names_python:
        code = "#!python"  # a command that the project's own environment installs
    action = judge(judged, shell.signs, allow, stdin, code)
    if action is not Action.SKIP:
        return Verdict(action, words)
    # --allow is compared with the expanded words, so it must end before a pattern.
    known = [
        UNKNOWN if "*" in word and mark_in(own) else word
        for word, own in zip(words, given, strict=True)
    ]
    return Verdict(action, words, shown(allow_words([words[0], *known[1:]])))


def start_of_code(shell: Shell, name: str) -> str:
    if (text := shell.state.written.get(shell.path_of(name))) and "/" in name:
        return text
    return _start_of(_program_file(shell, name), CODE_CHARACTERS)


def _program_file(shell: Shell, name: str) -> Path | None:
    if "/" in name:
        return find_file(shell, name)
    folders = shell.state.text("PATH")
    is_searched = shell.trial and not mark_in(name, folders) and len(name) < 255
    found = shutil.which(name, path=plain(folders)) if is_searched else None
    return Path(found) if found else None


def _start_of(path: Path | None, size: int) -> str:
    try:
        with (path or Path()).open(errors="replace") as file:
            return file.read(size)
    except OSError:
        return ""


def _program_mark(shell: Shell, words: list[str], what: str) -> str:
    mark, verdict = shell.depends_on_command(as_run(shell, words), what), shell.setting.verdict
    if shell.trial and verdict and verdict.action is Action.SKIP:
        return skipped(mark, verdict.allow)
    return mark


def note_changes(shell: Shell, words: list[str]) -> None:
    """Note the files that a program may change."""
    verdict, state = shell.setting.verdict, shell.state
    if verdict and verdict.action in (Action.READ, Action.LAUNCH):
        return
    words, mark = as_run(shell, words), _program_mark(shell, words, "a file changed by")
    shell.spend(len(words) / 2)
    change = change_of(words, state.text("PWD"), mark, _code_of(shell, words))
    if change:
        shell.findings.changes.append(change)
    if change and change.kind not in (Effect.MAKES_FOLDERS, Effect.MAKES_FILES, Effect.DOWNLOADS):
        changed = filter(change.names, state.written)
        state.written = {**state.written, **dict.fromkeys(changed, mark + LOOSE)}


def forget_written_since(shell: Shell, words: list[str], before: Mapping[str, str]) -> None:
    """Mark as unknown the files that a skipped command's own redirections wrote."""
    state, mark = shell.state, _program_mark(shell, words, "a file changed by")
    changed = [path for path, text in state.written.items() if before.get(path) is not text]
    if changed:
        state.written = {**state.written, **dict.fromkeys(changed, mark + LOOSE)}


def _code_of(shell: Shell, words: list[str]) -> str:
    """Read a program that the user wrote, since its text names the files that it works on."""
    rest = python_call(words)[1] if is_python(words[0]) else words
    if rest[:1] in ([], ["-"]):
        return shell.state.stdin or ""
    name, value = [*rest, ""][:2]
    if name == "-c":
        return value
    name = value.replace(".", "/") + ".py" if name == "-m" else name
    path = find_file(shell, name) if is_python(words[0]) else _program_file(shell, name)
    is_text = is_python(words[0]) or _start_of(path, 2) == "#!"
    text = _start_of(path, MAX_SCRIPT_CHARACTERS // 8) if is_text else ""
    shell.spend(len(text) / 2000)
    return shell.state.written.get(shell.path_of(name), text)


def end_unknown(shell: Shell, words: list[str]) -> None:
    """Set the output and the status of a program whose work the reader cannot model."""
    state, verdict = shell.state, shell.setting.verdict
    is_skipped = bool(shell.trial and verdict and verdict.action is Action.SKIP)
    name = program_name(words[0])
    # A trial ends a loop that polls Ray, as its Ray is ready.
    polls_ray = shell.loop_depth and re.search(r"\bray\b", " ".join([*words, state.stdin or ""]))
    is_filter = name in ("grep", "head", "sort", "tail", "uniq")
    is_inverted = any(re.match(r"-\w*v", word) for word in words)
    filters_stand_in = is_filter and not is_inverted and state.stdin == _STAND_IN_OUTPUT
    if shell.is_walkthrough and not polls_ray and (is_skipped or filters_stand_in):
        state.status = int(not is_skipped and name == "grep")
        count = "0\n" if re.search(r" -\w*c", " ".join(words)) else ""
        state.write(count if state.status else _STAND_IN_OUTPUT)
        return
    causes = [] if is_skipped or not shell.trial else _output_causes(shell, words)
    if state.output is not None:
        own = _program_mark(shell, words, "the output of")
        state.write(mark_in(*([] if is_skipped else [state.stdin or ""]), own, *causes))
    state.stdin = skipped_mark(state.stdin or "") or None
    state.status = blamed(_program_mark(shell, words, "the success of"), *causes)
    if is_skipped:  # some skipped commands count as a success, as in `pip install . && cd ..`
        inner = innermost(as_run(shell, words))
        prepares = installs(inner) or program_name(inner[0]) == "mkdir"
        if always_succeeds(inner) or (prepares and shell.is_in_and_list):
            state.status = 0
    elif _ACTIVATES.match(" ".join(words)) and (mark := skipped_mark(*words)):
        state.forget_all(mark)


def _output_causes(shell: Shell, words: list[str]) -> list[str]:
    """List all that may decide what a program prints: its words, input, files and variables."""
    state, name, verdict = shell.state, program_name(plain(words[0])), shell.setting.verdict
    causes = [*words, *shell.setting.causes, state.stdin or ""]
    may_read_anything = is_python(words[0]) or bool(verdict and verdict.action is Action.ALLOWED)
    text = " ".join([*words, state.stdin or ""])
    for variable, value in state.exported().items():
        if name in _READ_VARIABLES or (skipped_mark(value) and variable in text):
            causes.append(value)
    if name in TEXT_PROGRAMS or not (shell.findings.changes or state.written):
        return causes
    operands = [word for word in words[1:] if not word.startswith("-")]
    if name in _READ_FILES_AFTER_A_PATTERN:
        operands = operands[1:]
    if name in ("ls", "du", "find") and not any(each.startswith((".", "/")) for each in operands):
        operands = operands or ["."]
    is_reader = name in (*_READ_FILES.split(), *_READ_FILES_AFTER_A_PATTERN)
    if may_read_anything:
        operands += re.findall(r"""['"]([^'"\n]+)['"]""", text)[:50]
    for at, word in enumerate(operands[:200], 1):
        is_file = is_reader and name != "find" and at == len(operands) and state.stdin is None
        causes.append(file_mark(shell, word, is_surely_a_path=is_file))
    return causes
