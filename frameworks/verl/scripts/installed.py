"""Find the release of verl that a script would import, without running anything."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from ..which_release import Found
from .reading import Script
from .settings import script_settings

_ACTIVATES = re.compile(r"""(?:^|\s)(?:source|\.) +["']?([\w./-]+/bin/activate)\b""")
# Only running the script would show which environment one of these chooses.
_CHOOSES = re.compile(r"\b(activate|(module|spack) load|(conda|mamba|uv|poetry|pixi) run)\b")


def installed_version(script: Script, python: str | None = None) -> str | None:
    """The version of the project's own copy of verl, or else of the one that its Python has.

    That Python is the one that the script names, or else `python`, or else the first on PATH.
    """
    if version := script_settings(script).config.verl_version:
        return version
    return _version_in(_environment(script, python), "verl")


def found_for(script: Script, python: str | None = None) -> Found:
    """What a script's surroundings show of its release: its project's copy, and its Python's."""
    config, environment = script_settings(script).config, _environment(script, python)
    return Found(
        own=config.verl_version,
        own_config=config.verls_keys,
        installed=_version_in(environment, "verl"),
        installed_vllm=_version_in(environment, "vllm"),
    )


def _environment(script: Script, python: str | None) -> Path | None:
    """The folder of the Python environment that the script uses. None if only a run would tell."""
    named = []
    for path in script.launch.files:
        try:
            text = re.sub(r"(?m)^\s*#.*", "", path.read_text(errors="replace"))
        except OSError:
            return None
        if _CHOOSES.search(_ACTIVATES.sub("", text)):
            return None
        named += _ACTIVATES.findall(text)
    words = (word for command in script.launch.commands for word in command)
    named += [word for word in words if re.search(r"/bin/python[\d.]*$", word)]
    search_path = script.launch.variables.get("PATH") or script.environment.get("PATH")
    python = named[-1] if named else python or shutil.which("python3", path=search_path)
    if not python:
        return None
    return ((script.launch_folder or script.folder) / python).parent.parent


def _version_in(environment: Path | None, package: str) -> str | None:
    pattern = f"lib/python3*/*-packages/{package}-*.dist-info"
    with suppress(OSError, ValueError):
        for each in environment.glob(pattern) if environment else ():
            return each.name.removeprefix(f"{package}-").removesuffix(".dist-info")
    return None
