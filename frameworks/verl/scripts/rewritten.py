"""Which files a script's allowed commands may write in every run, so that no pin can hold them."""

import os
import re
from pathlib import Path

from ....shell.trial.effects import may_write_files
from ....shell.trial.words import program_name
from .reading import Script
from .skipped import allowed_before_launch

_PROGRAM_SUFFIXES = (".py", ".sh", ".bash")


def is_named_by_allowed(script: Script, path: Path) -> bool:
    """Whether an allowed command has the file's name in its arguments, or in its program's text."""
    name = re.compile(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(os.fsencode(path.name)))
    # In a program's text, a folder's name such as `model` is mostly just a word.
    in_text = re.compile(b"/" + name.pattern) if os.path.isdir(path) else name  # noqa: PTH112
    for words in writing_commands(script):
        is_interpreted = re.match(r"python|bash|sh$", program_name(words[0]))
        files = (word for word in words if word.endswith(_PROGRAM_SUFFIXES))
        program = next(files, "") if is_interpreted else words[0]
        if any(name.search(os.fsencode(word)) for word in words if word != program):
            return True
        file = script.folder / program
        is_text = program.endswith(_PROGRAM_SUFFIXES) and os.path.isfile(file)  # noqa: PTH113
        if is_text and file.name != path.name and in_text.search(file.read_bytes()):
            return True
    return False


def writing_commands(script: Script) -> list[list[str]]:
    """The allowed commands before the launch that may write files."""
    commands = allowed_before_launch(script) if script.allow else []
    return list(filter(may_write_files, commands))
