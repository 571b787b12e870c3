"""Find the release of verl that a script would import, without running anything."""

import re
import shutil
from contextlib import suppress

from .reading import Script
from .settings import script_settings

_CHOOSE_AN_ENVIRONMENT = ("conda", "mamba", "micromamba", "module", "uv")


def installed_version(script: Script, python: str | None = None) -> str | None:
    """The version of the project's own copy of verl, or else of the one that its Python has.

    That Python is the one that the script names, or else `python`, or else the first on PATH.
    """
    if version := script_settings(script).config.verl_version:
        return version
    words = [word for command in script.launch.commands for word in command]
    if any(word in _CHOOSE_AN_ENVIRONMENT for word in words):
        return None  # only running the script would show which
    named = [word for word in words if re.search(r"/bin/(python[\d.]*|activate)$", word)]
    search_path = script.launch.variables.get("PATH") or script.environment.get("PATH")
    python = named[-1] if named else python or shutil.which("python3", path=search_path)
    if not python:
        return None
    environment = ((script.launch_folder or script.folder) / python).parent.parent
    with suppress(OSError, ValueError):
        for each in environment.glob("lib/python3*/*-packages/verl-*.dist-info"):
            return each.name.removeprefix("verl-").removesuffix(".dist-info")
    return None
