"""Build the arguments and the environment with which a trial starts verl."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...frameworks.verl.launch_signs import CONFIG_FOLDER_OPTIONS, CONFIG_NAME_OPTION
from ...shell.trial.words import has_option, is_python, python_call
from .files import Copies
from .orders import RefusalError
from .shells import OWN_NAMES, PLACE_VARIABLE

_PATH = re.compile(r"""(?:file://)?([^\s,=:\[\]{}'"]+)""")
# Only a value that matches one of these is swapped for a copy. Others may just share a file's name.
_PATH_KEY, _LIKE_A_PATH = re.compile(r"(path|file|dir|config)s?\Z"), re.compile(r"/|\.[A-Za-z]")


def hooked_environment(
    own: Mapping[str, str], hook_orders: Mapping[str, Any], defaults: Mapping[str, str]
) -> dict[str, str]:
    """Restore the run's variables among the script's, which may have replaced or dropped them."""
    dropped = [*hook_orders["unset"], *hook_orders["rivals"], PLACE_VARIABLE, f"*{OWN_NAMES}*"]
    kept = {
        name: value
        for name, value in own.items()
        if not any(fnmatchcase(name, pattern) for pattern in dropped)
        and not (name.startswith("BASH_FUNC_") and OWN_NAMES in value)
    }
    for name, (ours, between) in hook_orders["lists"].items():
        entries = kept[name].split(between) if kept.get(name) else []
        kept[name] = between.join([ours, *(x for x in entries if x not in ours.split(between))])
    return {**defaults, **kept, **hook_orders["variables"]}


def interpreter_and_rest(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split a launch into Python with its options, and `-m MODULE ...` or `FILE ...`."""
    if not is_python(words[0]):
        return [], list(words)
    options, rest = python_call(words)
    if has_option(options, "-I -E -S"):
        cause = "The script starts Python with -I, -E or -S, which keeps rlvram's settings out."
        raise RefusalError(cause, "leave that option out.")
    return [words[0], *(word for option in options for word in option if word)], rest


class CopySwap:
    """Points verl's arguments and variables at the copies of what the script wrote."""

    def __init__(self, copies: Copies, find: Callable[[str], Path]) -> None:
        self._copies, self._find = copies, find
        self.swapped: list[Path] = []  # the files of which verl gets the copy

    def arguments(self, words: Sequence[str]) -> list[str]:
        """Swap the paths in `words`, which start with `-m MODULE` or with a file."""
        entry = words[1].replace(".", "/") if words[0] == "-m" else words[0]
        swapped = [self._copies.with_original_paths(word) for word in words]
        for at, word in enumerate(swapped):
            key, equals, value = word.partition("=") if "=" in word else ("", "", word)
            is_config_folder = (key or words[at - 1]) in CONFIG_FOLDER_OPTIONS
            # Hydra starts a relative --config-path at the entry point's folder.
            beside = self._copy(str(Path(entry).parent / value), True) if is_config_folder else None
            if is_config_folder or _PATH_KEY.search(key) or _LIKE_A_PATH.search(value):
                swapped[at] = key + equals + (beside or self._in_text(value, is_config_folder))
        name = CONFIG_NAME_OPTION.search(" ".join(swapped))
        if name and not any(word.partition("=")[0] in CONFIG_FOLDER_OPTIONS for word in swapped):
            for config in self._copies.configs():
                if config.name == f"{name[1]}.yaml":  # in the entry point's own config folder
                    at = 2 if words[0] == "-m" else 1
                    swapped.insert(at, f"--config-path={self._copies.for_verl(config.parent)}")
                    break
        return swapped

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        swapped = {}
        for name, value in environment.items():
            value = self._copies.with_original_paths(value)
            if name == "PYTHONPATH":
                swapped[name] = os.pathsep.join(map(self._for_imports, value.split(os.pathsep)))
            else:
                is_file = (
                    name not in ("PWD", "OLDPWD") and self._find(value) in self._copies.configs()
                )
                swapped[name] = (is_file and self._copy(value)) or value
        return swapped

    def _for_imports(self, entry: str) -> str:
        modules = (path for path in self._copies.configs() if path.suffix == ".py")
        has_module = any(self._find(entry) in path.parents for path in modules)
        return (has_module and self._copy(entry or ".", True)) or entry

    def _in_text(self, text: str, may_be_any_folder: bool) -> str:
        def swap(found: re.Match[str]) -> str:
            return found[0].replace(found[1], self._copy(found[1]) or found[1])

        bare = text.strip("'\"")
        whole = self._copy(bare, may_be_any_folder)
        return text.replace(bare, whole) if whole else _PATH.sub(swap, text)

    def _copy(self, name: str, may_be_any_folder: bool = False) -> str | None:
        """Give a path's copy, if any. The working folder and its parents are not swapped."""
        path, here = self._find(name), self._find(".")
        if not name or (path in (here, *here.parents) and not may_be_any_folder):
            return None
        copy = self._copies.for_verl(path)
        if copy:
            self.swapped.append(path)
            self.swapped += [each for each in self._copies.configs() if path in each.parents]
        return str(copy) if copy else None
