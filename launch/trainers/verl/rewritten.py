"""The files that a script's allowed commands may write in every run, and that no pin can hold."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ....frameworks.verl.scripts.reading import Script, read_command
from ....frameworks.verl.scripts.skipped import allowed_before_launch
from ....protocols.planning.plan import Plan
from ....results.store.records import FoundInput
from ....shell.trial.words import program_name
from ....slurm.site import Site

_WRITE_NO_FILES = ("mkdir", "sleep", "nvidia-smi", "kill", "pkill", "ray", "wandb")
_PROGRAM_SUFFIXES = (".py", ".sh", ".bash")


def rewritten_files(
    plan: Plan, site: Site, data: Mapping[str, Path], code: Mapping[str, Path]
) -> list[str]:
    """Their names. Any program may prepare data, but code and configs must be named by it."""
    if not (script := _writing_script(plan, site)):
        return []
    return [*data, *(name for name, path in code.items() if is_named_by_allowed(script, path))]


def rewritable_inputs(
    plan: Plan, site: Site, found: Mapping[str, FoundInput]
) -> dict[str, FoundInput]:
    """Those that may change during a run by the run's own doing.

    A path of unknown use may be an output. A model, like code, must be named by the command.
    """
    script = _writing_script(plan, site)

    def is_rewritable(each: FoundInput) -> bool:
        if not script or each["kind"] in ("other", "verl", "packages"):
            return each["kind"] == "other"
        paths = map(Path, each["paths"])
        return each["kind"] == "data" or any(is_named_by_allowed(script, path) for path in paths)

    return {name: each for name, each in found.items() if is_rewritable(each)}


def _writing_script(plan: Plan, site: Site) -> Script | None:
    """The script, if one of its allowed commands may write files."""
    protocol = plan.protocol
    if not (protocol.script and protocol.script_allow):
        return None
    environment = os.environ | site.environment
    script = read_command(protocol.script, plan.path.parent, environment, protocol.script_allow)
    return script if _writing_commands(script) else None


def is_named_by_allowed(script: Script, path: Path) -> bool:
    """Whether an allowed command has the file's name in its arguments, or in its program's text."""
    name = re.compile(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(os.fsencode(path.name)))
    # In a program's text, a folder's name such as `model` is mostly just a word.
    in_text = re.compile(b"/" + name.pattern) if os.path.isdir(path) else name  # noqa: PTH112
    for words in _writing_commands(script):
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


def _writing_commands(script: Script) -> list[list[str]]:
    commands = allowed_before_launch(script) if script.allow else []
    return [words for words in commands if program_name(words[0]) not in _WRITE_NO_FILES]
