"""Read the hook's record of a user's script: whether the settings applied, and how it ended."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...protocols.secrets import hidden, may_be_equal
from ..store.records import SCRIPT_ORDERS, SETTINGS, Launch
from .events import json_lines


@dataclass(frozen=True)
class ScriptRecord:
    """What the hook saw of one run. The defaults describe a run that has no script."""

    fault: str = ""  # why the run's settings cannot be trusted to have applied
    failed: bool = False  # verl raised an error, whatever the script's exit code
    ended: bool = True  # False if verl was killed, or left running


def read_script_record(folder: Path, launch: Launch) -> ScriptRecord:
    if launch["configuration_id"] is None or SCRIPT_ORDERS not in launch["variables"]:
        return ScriptRecord()
    lines = [line for _, line in json_lines(folder / SETTINGS)]
    # Earlier releases stored the wanted values at launch. Now only the hook's record has them.
    always = json.loads(launch["variables"][SCRIPT_ORDERS]).get("always", {})
    endings = [line.get("failed") for line in lines if line.get("event") == "ended"]
    fault = _fault(lines, {key: value for key, (value, _) in always.items()})
    return ScriptRecord(fault, any(endings), bool(endings))


def composed_config(folder: Path) -> dict[str, Any] | None:
    """The settings that verl really composed in the run of this folder, if it had a script."""
    configs = [line.get("config") for _, line in json_lines(folder / SETTINGS)]
    return next((config for config in reversed(configs) if isinstance(config, dict)), None)


def composed_version(folder: Path) -> str | None:
    """The version of the verl that the run of this folder imported, if it recorded one."""
    versions = [line.get("verl_version") for _, line in json_lines(folder / SETTINGS)]
    return next((version for version in reversed(versions) if isinstance(version, str)), None)


def applied_columns(folder: Path) -> dict[str, dict[str, Any]] | None:
    """By key, the `value` that the run's columns gave it, and whether it `existed` in the config.

    None if the run was recorded without them.
    """
    found = (line.get("columns") for _, line in json_lines(folder / SETTINGS))
    return next((columns for columns in found if isinstance(columns, dict)), None)


def _fault(lines: list[dict[str, Any]], wanted: Mapping[str, Any]) -> str:
    if causes := [line["cause"] for line in lines if "cause" in line]:
        return str(causes[0])[:500]
    starts = [line["settings"] for line in lines if isinstance(line.get("settings"), dict)]
    configs = [line["config"] for line in lines if "config" in line]
    if len(starts) > 1:
        return "The script starts verl more than once."
    if not starts or not configs:
        return "verl never composed its settings with rlvram's hook loaded."
    for key, value in {**starts[0], **wanted}.items():
        if not may_be_equal(found := select(configs[-1], key), value):
            return f"verl had {key}={hidden(str(found))[:100]}, but the run needs {value}."
    return ""


def select(config: Any, key: str) -> Any:
    """The value of a dotted key, or None."""
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config
