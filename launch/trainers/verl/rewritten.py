"""The files that a script's allowed commands may write in every run, and that no pin can hold."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ....protocols.planning.plan import Plan
from ....protocols.trial.words import program_name
from ....protocols.verl.scripts.reading import Script, read_command
from ....protocols.verl.scripts.skipped import allowed_before_launch
from ....slurm.site import Site

_WRITE_NO_FILES = ("mkdir", "sleep", "nvidia-smi", "kill", "pkill", "ray", "wandb")
_PROGRAM_SUFFIXES = (".py", ".sh", ".bash")


def rewritten_files(
    plan: Plan, site: Site, data: Mapping[str, Path], code: Mapping[str, Path]
) -> list[str]:
    """Their names. Any program may prepare data, but code and configs must be named by it."""
    protocol = plan.protocol
    if not (protocol.script and protocol.script_allow):
        return []
    environment = os.environ | site.environment
    script = read_command(protocol.script, plan.path.parent, environment, protocol.script_allow)
    named = [name for name, path in code.items() if is_named_by_allowed(script, path)]
    return [*data, *named] if _writing_commands(script) else []


def is_named_by_allowed(script: Script, path: Path) -> bool:
    """Whether an allowed command has the file's name in its arguments, or in its program's text."""
    name = re.compile(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(os.fsencode(path.name)))
    for words in _writing_commands(script):
        is_interpreted = re.match(r"python|bash|sh$", program_name(words[0]))
        files = (word for word in words if word.endswith(_PROGRAM_SUFFIXES))
        program = next(files, "") if is_interpreted else words[0]
        texts = [os.fsencode(word) for word in words if word != program]
        file = script.folder / program
        if program.endswith(_PROGRAM_SUFFIXES) and os.path.isfile(file) and file.name != path.name:  # noqa: PTH113
            texts.append(file.read_bytes())
        if any(map(name.search, texts)):
            return True
    return False


def _writing_commands(script: Script) -> list[list[str]]:
    commands = allowed_before_launch(script) if script.allow else []
    return [words for words in commands if program_name(words[0]) not in _WRITE_NO_FILES]
