"""The YAML files of a script's launch, and the value that a key has with them."""

from pathlib import Path

from .reading import Script
from .settings import ScriptSettings, launch_config


def config_files(script: Script) -> list[Path]:
    """The user's files that Hydra reads, among them those of a project's own copy of verl."""
    return list(dict.fromkeys(launch_config(script).files))


def missing_config(script: Script) -> str | None:
    """The names of the config files that the launch needs and that were not found."""
    return ", ".join(launch_config(script).missing) or None


def script_setting(script: Script, key: str) -> str | None:
    """A key's value in the arguments or else the YAML. None if it is null, unknown or not set."""
    return ScriptSettings(script).text(key)
