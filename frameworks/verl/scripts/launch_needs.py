"""What a start of verl takes from its script: words, variables, files and local servers."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ....shell.paths import absolute, covers
from ....shell.shell import Call
from ....shell.trial.rule import LOCAL_ADDRESS, LOG_SUFFIXES
from ....shell.unknown import UNKNOWN, plain, shown
from ..launch_signs import CONFIG_FOLDER_OPTIONS
from ..overrides import Overrides
from .launch import Start

# A trial sets these itself, whatever the script says.
_REPLACED_KEY = re.compile(
    r"(ray_kwargs\.)?ray_init\.(address|_temp_dir)|hydra\.run\.dir|trainer\.(resume_mode"
    r"|resume_from_path|default_(local|hdfs)_dir|(rollout|validation)_data_dir)"
)
_REPLACED_VARIABLE = re.compile(
    r"RAY_(API_SERVER_)?ADDRESS|MASTER_(ADDR|PORT)|VLLM_(HOST_IP|PORT)|OLDPWD|PWD|_"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
)
_INPUT_KEY = re.compile(r"(_files|[._]path|_paths|config|_file)\Z")
_NOT_A_SERVER = re.compile(r"(?i)proxy|\Aray_|ray_init|master_|(ssh|slurm|pmix?|dashboard)_|head")
_PORT = re.compile(r"(?i)(\A|[._])(port|url|endpoint|api_base)\Z")
_MAX_CONFIG_CHARACTERS = 2**16


def settings_of(start: Start) -> dict[str, str]:
    """The launch's arguments and variables by name, without those that a trial replaces."""
    found: dict[str, str] = {}
    for at, word in enumerate(start.arguments):
        key, equals, _ = shown(word).lstrip("+~").partition("=")
        if not _REPLACED_KEY.fullmatch(key):
            name = key[:100] if equals else f"argument {at + 1}"
            found[name] = found.get(name, "") + word  # Hydra parses each repeat of a key
    return found | variables_of(start.call)


def variables_of(call: Call) -> dict[str, str]:
    variables = call.variables.items()
    return {f"${name}": text for name, text in variables if not _REPLACED_VARIABLE.fullmatch(name)}


def inputs_of(start: Start, inherited: dict[str, str]) -> list[str]:
    """The files and folders that verl reads, by absolute path. Some may be missing."""
    call = start.call
    texts = Overrides(map(plain, start.arguments)).texts
    own = {name: text for name, text in call.variables.items() if inherited.get(name) != text}
    found, home = [], call.variables.get("HOME", "~")
    for key, text in (*texts.items(), *own.items()):
        is_label = key.lower().endswith("name")  # runs are often named after their script
        if is_label or _REPLACED_KEY.fullmatch(key) or key in CONFIG_FOLDER_OPTIONS:
            continue
        for name in filter(None, re.split(r"""\s*[][,'"]\s*|\Afile://""", plain(text))[:200]):
            path = absolute(call.folder, re.sub(r"\A~(?=/)", lambda _: home, name))
            is_file = path in call.written or (UNKNOWN not in path and os.path.isfile(path))  # noqa: PTH113
            is_input = _INPUT_KEY.search(key) and not covers(path, absolute(call.folder, "."))
            if (is_input or is_file) and not path.endswith(LOG_SUFFIXES):
                found.append(path)
    entry = plain(start.entry)
    entry = absolute(
        call.folder, entry if entry.endswith(".py") else entry.replace(".", "/") + ".py"
    )
    beside_entry = entry.rpartition("/")[0]
    # Hydra takes --config-path from the entry point's folder.
    folders = [f"{beside_entry}/config"] + [
        absolute(base, texts[option])
        for option in CONFIG_FOLDER_OPTIONS
        if option in texts
        for base in (call.folder, beside_entry)
    ]
    for folder in folders:
        written = (path for path in call.written if covers(folder, path))
        found += [*_configs_in(folder), *(path for path in written if path.endswith(".yaml"))]
    for root in (".", *plain(call.variables.get("PYTHONPATH", "")).split(":")):
        package = absolute(call.folder, f"{root or '.'}/verl")
        if UNKNOWN not in package and os.path.isfile(f"{package}/__init__.py"):  # noqa: PTH113
            found += [package, f"{package}/trainer/main_ppo.py"]  # a glob may match only the file
    return list(dict.fromkeys([*found, entry]))


def _configs_in(folder: str) -> list[str]:
    try:
        return [] if UNKNOWN in folder else sorted(map(str, Path(folder).glob("*.yaml")))[:200]
    except OSError:
        return []


def names_a_server(start: Start, inherited: dict[str, str]) -> bool:
    """Whether a setting or a config gives verl a port, or an address on this machine."""
    for name, text in settings_of(start).items():
        is_inherited = inherited.get(name[1:]) == text
        if is_inherited or _NOT_A_SERVER.search(name.lstrip("$")):
            continue
        is_remote = re.search(r"://[\w-]+\.[a-z]", text)
        if LOCAL_ADDRESS.search(text) or (_PORT.search(name) and not is_remote):
            return True
    for path in inputs_of(start, inherited):
        text = start.call.written.get(path, "")
        is_config = path.endswith((".yaml", ".yml", ".json", ".py")) and UNKNOWN not in path
        if is_config and path not in start.call.written:
            with suppress(OSError), Path(path).open(errors="replace") as file:
                text = file.read(_MAX_CONFIG_CHARACTERS)
        if LOCAL_ADDRESS.search(text):
            return True
    return False
