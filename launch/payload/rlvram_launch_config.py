"""Find a launch's modules and compose its Hydra config, without running any of its code."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping, Sequence
from importlib import util
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


class MissingConfigError(Exception):
    """Names a config file that Hydra did not find."""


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


def compose(entry: Path, arguments: Sequence[str], read: list[str]) -> Any:
    """The config, or None if only the entry point itself can compose it. Fills in the files read.

    Hydra has no public call that takes a command line, so this follows its `_run_hydra`.
    """
    source = entry.read_bytes()
    given = _hydra_main_arguments(source)
    if given is None or util.find_spec("hydra") is None:
        return None
    from hydra._internal.hydra import Hydra
    from hydra._internal.utils import create_automatic_config_search_path, get_args_parser
    from hydra.errors import HydraException, MissingConfigException
    from hydra.types import RunMode
    from omegaconf.errors import OmegaConfBaseException

    def note_file(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and str(details[0]).endswith((".yaml", ".yml")):
            read.append(str(details[0]))

    options, others = get_args_parser().parse_known_args(arguments)
    folder = options.config_path or given.get("config_path")
    search_path = create_automatic_config_search_path(str(entry), None, folder)
    if options.config_dir:
        search_path.append("command-line", f"file://{Path(options.config_dir).absolute()}")
    name = options.config_name or given.get("config_name")
    add_empty_package("verl.trainer.config")  # Hydra imports it for a search path of `pkg://`
    sys.addaudithook(note_file)
    try:
        hydra = Hydra.create_main_hydra2(task_name="app", config_search_path=search_path)
        return hydra.compose_config(name, [*options.overrides, *others], RunMode.RUN)
    except MissingConfigException as error:
        if b"ConfigStore" in source:  # it registers configs of its own
            return None
        raise MissingConfigError(error.missing_cfg_file or f"{folder}/{name}") from None
    except (HydraException, OmegaConfBaseException):
        return None


def _hydra_main_arguments(source: bytes) -> Mapping[str, Any] | None:
    """Those of the entry point's `@hydra.main(...)`, if they are written out."""
    try:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hydra.main":
                given = dict(zip(("config_path", "config_name"), node.args))
                given |= {each.arg: each.value for each in node.keywords if each.arg}
                return {name: ast.literal_eval(value) for name, value in given.items()}
    except (SyntaxError, ValueError):
        pass
    return None
