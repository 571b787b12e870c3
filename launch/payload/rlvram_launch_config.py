"""Find a launch's modules and compose its Hydra config, without running any of its code."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import util
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from rlvram_entry_point import EntryPoint, UnreadableError

_OF_AN_OVERRIDE = ("Could not override", "Could not append", "Could not delete", "Error merging o")


class MissingConfigError(Exception):
    """Names a config file that Hydra did not find."""


class RejectedOverrideError(Exception):
    """Holds what Hydra says of the override."""


def module_file(name: str) -> Path | None:
    """A folder without __init__.py, such as a checkout named verl, is no module."""
    spec = find_module(name)
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def find_module(name: str) -> ModuleSpec | None:
    """Its packages enter sys.modules empty, as importing verl would import torch."""
    parent = name.rpartition(".")[0]
    if parent and not add_empty_package(parent):
        return None
    try:
        return util.find_spec(name)
    except (ImportError, ValueError):
        return None


def add_empty_package(name: str) -> bool:
    """Whether there is such a package."""
    if name not in sys.modules:
        spec = find_module(name)
        if spec is None or spec.submodule_search_locations is None:
            return False
        sys.modules[name] = util.module_from_spec(spec)
    return True


def compose(entry: EntryPoint, arguments: Sequence[str], read: list[str], is_sure: bool) -> Any:
    """The config, or None if only the entry point itself can compose it. Fills in the files read.

    Hydra's errors are raised only if `is_sure`, which says that the launch would meet them too.
    Hydra has no public call that takes a command line, so this follows its `_run_hydra`.
    """
    main = entry if entry.hydra_calls() else entry.wrapped_main()
    if not (main and len(main.hydra_calls()) == 1 and util.find_spec("hydra")):
        return None
    from hydra._internal.hydra import Hydra
    from hydra._internal.utils import create_automatic_config_search_path, get_args_parser
    from hydra.errors import HydraException, MissingConfigException, OverrideParseException
    from hydra.types import RunMode
    from omegaconf.errors import OmegaConfBaseException

    def note_file(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and str(details[0]).endswith((".yaml", ".yml")):
            read.append(str(details[0]))

    options, others = get_args_parser().parse_known_args(arguments)
    try:
        folder = options.config_path or main.hydra_argument("config_path")
        name = options.config_name or main.hydra_argument("config_name")
    except UnreadableError:
        return None
    search_path = create_automatic_config_search_path(str(main.path), None, folder)
    if options.config_dir:
        search_path.append("command-line", f"file://{Path(options.config_dir).absolute()}")
    add_empty_package("verl.trainer.config")  # Hydra imports it for a search path of `pkg://`
    sys.addaudithook(note_file)
    try:
        hydra = Hydra.create_main_hydra2(task_name="app", config_search_path=search_path)
        return hydra.compose_config(name, [*options.overrides, *others], RunMode.RUN)
    except (HydraException, MissingConfigException, OmegaConfBaseException) as error:
        if is_sure and isinstance(error, MissingConfigException):
            raise MissingConfigError(error.missing_cfg_file or f"{folder}/{name}") from None
        said = str(error).strip().partition("\n")[0].rstrip(".")
        if is_sure and isinstance(error, OverrideParseException):
            raise RejectedOverrideError(f"{error.override}: {said}") from None
        if is_sure and said.startswith(_OF_AN_OVERRIDE):
            raise RejectedOverrideError(said) from None
        return None
