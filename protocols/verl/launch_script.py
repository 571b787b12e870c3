"""The arguments that a launch script gives to verl. The script is read, never run."""

import re
from collections.abc import Mapping
from itertools import pairwise

from ..errors import InputError, Problem
from .shell_words import UNKNOWN, ShellError, WordReader

MAX_SCRIPT_CHARACTERS = 2**20

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_END_OF_COMMAND = re.compile(r"[\n;|()]|&(?!>)|\Z")
_HERE_DOCUMENT = re.compile(r"<<-?[ \t]*[\"'\\]?(\w+)[\"']?")
_REDIRECTION = re.compile(r"(?:\d{0,4}|&)[<>]+[&|]?[ \t]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(\(?)", re.ASCII)
_ARRAY_END = re.compile(r"\)")
_NEW_LINE = re.compile(r"\n")
_ENTRY_POINT = re.compile(r"(?:verl|recipe)[\w./]*[./]main_\w+(?:\.py)?$")
_OVERRIDE = re.compile(r"[+~]*[\w.]+=")

_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_OPENERS = ("if", "case", "for", "while", "until")
_CLOSERS = ("fi", "esac", "done")
_JOINERS = ("then", "else", "elif", "do", "{", "}", "!")


def launch_arguments(text: str, place: str, environment: Mapping[str, str]) -> list[str]:
    """What follows verl's entry point. A file of nothing but overrides is its own answer."""
    if len(text) > MAX_SCRIPT_CHARACTERS:
        cause = f"is longer than the limit of {MAX_SCRIPT_CHARACTERS >> 20} MiB."
        raise InputError(Problem(place, cause, "give the overrides themselves."))
    script = _Script(text, {name: [value] for name, value in environment.items()})
    try:
        commands = script.commands()
    except (ShellError, RecursionError) as error:
        line = text.count("\n", 0, script.position) + 1
        cause = f"{error}." if isinstance(error, ShellError) else "nests too deeply."
        place += f", line {line}"
        raise InputError(Problem(place, cause, "check it with bash -n.")) from None
    launches = {
        tuple(command[index + 1 :])
        for command in commands
        for index, word in enumerate(command)
        if _ENTRY_POINT.search(word[-200:]) and command[0] != "echo"
    }
    words = [word for command in commands for word in command]
    if not launches and words and all(map(_OVERRIDE.match, words)):
        return words
    if len(launches) != 1:
        cause = f"starts verl.trainer.main_ppo in {len(launches)} ways."
        cause = cause if launches else "does not start verl.trainer.main_ppo."
        raise InputError(Problem(place, cause, "give a script with one launch, or its overrides."))
    return list(launches.pop())


class _Script(WordReader):
    """Conditions are not evaluated: what a branch or a loop changes is unknown afterwards."""

    def __init__(self, text: str, variables: dict[str, list[str]]) -> None:
        super().__init__(text, variables)
        self._open_blocks = 0
        self._after_condition = False
        self._here_documents: list[str] = []

    def commands(self) -> list[list[str]]:
        commands = []
        while self.position < len(self.text):
            command = self._command()
            commands.append(command)
            for flag, word in pairwise(command):
                if flag in ("-c", "-lc") and "main_" in word:
                    commands += _Script(word, dict(self.variables)).commands()
        return commands

    def _command(self) -> list[str]:
        words: list[str] = []
        while self.match(_BLANKS) and not (end := self.match(_END_OF_COMMAND)):
            declares = not words or words[0] in _DECLARATIONS
            if document := self.match(_HERE_DOCUMENT):
                self._here_documents.append(document[1])
            elif self.match(_REDIRECTION):
                self.fields()
            elif declares and (assignment := self.match(_ASSIGNMENT)):
                self._assign(*assignment.groups())
            else:
                words += self.fields()
                while words and words[0] in (*_OPENERS, *_CLOSERS, *_JOINERS):
                    self._enter(words.pop(0))
        if words[:1] == ["unset"]:
            self.variables.update({name: [] for name in words[1:]})
        self._after_condition = self.text.endswith(("&&", "||"), 0, self.position)
        if end and end[0] == "\n":
            self._skip_here_documents()
        return words

    def _enter(self, keyword: str) -> None:
        self._open_blocks += (keyword in _OPENERS) - (keyword in _CLOSERS)
        if keyword == "for" and self.match(_BLANKS):
            self.variables[self.value()] = [UNKNOWN]

    def _assign(self, name: str, appends: str, is_array: str) -> None:
        old = self.variables.get(name, [])
        new = self._array() if is_array else [self.value()]
        conditional = self._open_blocks > 0 or self._after_condition
        if is_array and conditional:
            kept = old if appends else list(map(_without_value, old))
            new = kept + list(map(_without_value, new))
        elif is_array:
            new = old + new if appends else new
        elif appends:
            new = ["".join(old[:1]) + (UNKNOWN if conditional else new[0])]
        elif conditional and new != old:
            new = [UNKNOWN]
        self.variables[name] = new

    def _array(self) -> list[str]:
        elements: list[str] = []
        while self.match(_BLANKS) and not self.match(_ARRAY_END):
            start = self.position
            if not self.match(_NEW_LINE):
                elements += self.fields()
            if self.position == start:
                raise ShellError("has an array that is not closed")
        return elements

    def _skip_here_documents(self) -> None:
        while self._here_documents:
            end = re.compile(rf"^\t*{self._here_documents.pop(0)}$", re.MULTILINE)
            found = end.search(self.text, self.position)
            self.position = found.end() if found else len(self.text)


def _without_value(element: str) -> str:
    key = _OVERRIDE.match(element)
    return (key[0] if key else "") + UNKNOWN
