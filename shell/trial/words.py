"""Split a command's words into its program, options and operands."""

from __future__ import annotations

import re
from collections.abc import Sequence

SHELLS = ("bash", "sh", "dash", "zsh")
Options = list[tuple[str, str]]  # each option with its value, or with "" if it takes none

_PYTHON = re.compile(r"python[\d.]*")
_PROGRAM_FOLDER = re.compile(r"(?:\A|bin/|libexec/|shims/|\A/.*/)[^/]*\Z")


def program_name(word: str) -> str:
    """Name a program without its folder. `./test` is the user's own, so it keeps its path."""
    return word.rpartition("/")[2] if _PROGRAM_FOLDER.search(word) else word


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(word.rpartition("/")[2]))


def leading_options(words: Sequence[str], valued: str) -> tuple[Options, list[str]]:
    """Split off the options before the first operand. `valued` lists those that take a value."""
    takes_value, options, rest = valued.split(), Options(), list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            is_next = name in takes_value and not equals and rest
            options.append((name, rest.pop(0) if is_next else value))
            continue
        for at, letter in enumerate(word[1:], 2):
            if f"-{letter}" in takes_value:
                options.append((f"-{letter}", word[at:] or (rest.pop(0) if rest else "")))
                break
            options.append((f"-{letter}", ""))
    return options, rest


def all_options(words: Sequence[str], valued: str = "") -> tuple[Options, list[str]]:
    """Separate options from operands, which GNU programs accept in any order."""
    end = words.index("--") if "--" in words else len(words)
    options, operands, rest = Options(), [], list(words[:end])
    while rest:
        found, rest = leading_options(rest, valued)
        options += found
        operands += rest[:1]
        rest = rest[1:]
    return options, [*operands, *words[end + 1 :]]


def values_of(options: Options, names: str) -> list[str]:
    return [value for name, value in options if name in names.split()]


def has_option(options: Options, names: str) -> bool:
    """Whether any of the named options is given. A long option may be abbreviated."""
    return any(
        name == wanted or (name.startswith("--") and wanted.startswith(name))
        for name, _ in options
        for wanted in names.split()
    )


def python_call(words: Sequence[str]) -> tuple[Options, list[str]]:
    """Split Python's own options from the rest: `-m MODULE ...`, `-c CODE ...` or `FILE ...`."""
    options, rest = Options(), list(words[1:])
    while rest and rest[0].startswith("-") and rest[0] != "-":
        size = 2 if re.fullmatch(r"-[^-mcWX]*[mcWX]", rest[0]) else 1
        found, rest = leading_options(rest[:size], "-m -c -W -X")[0], rest[size:]
        if found and found[-1][0] in ("-m", "-c"):
            return [*options, *found[:-1]], [*found[-1], *rest]
        options += found
    return options, rest
