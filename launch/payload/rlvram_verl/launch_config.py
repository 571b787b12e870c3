"""Find a launch's modules and compose its Hydra config, without running any of its code."""

from __future__ import annotations

import ast
import os
import pathlib
import sys
from collections.abc import Sequence
from importlib import util
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_OVERRIDE_ERRORS = ("Could not override", "Could not append", "Could not delete", "Error merging o")
# All that may be called or looked up to work out a path. None of these changes anything.
_MODULES = {"os": os, "pathlib": pathlib}
_MEMBERS = (
    *("path", "dirname", "abspath", "realpath", "normpath", "join", "expanduser", "getcwd"),
    *("environ", "getenv", "get", "fspath", "Path", "parent", "parents", "resolve", "absolute"),
    *("joinpath", "with_name", "as_posix", "cwd", "stem"),
)


class UnreadableError(Exception):
    """A value that only running the entry point would reveal."""


class EntryPoint:
    """A Python file, parsed but never run."""

    def __init__(self, path: Path) -> None:
        self.path, self.source = path, path.read_bytes()
        try:
            self._nodes = list(ast.walk(ast.parse(self.source)))
        except (SyntaxError, ValueError):
            self._nodes = []
        self.imports: dict[str, str] = {}  # the full name of each imported name
        for node in self._nodes:
            if isinstance(node, ast.Import):
                for each in node.names:
                    top = each.name.partition(".")[0]
                    self.imports[each.asname or top] = each.name if each.asname else top
            elif isinstance(node, ast.ImportFrom) and not node.level:
                self.imports |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}

    def hydra_calls(self) -> list[ast.Call]:
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        return [call for call in calls if self._full_name(call.func) == "hydra.main"]

    def wrapped_main(self) -> EntryPoint | None:
        """Find the module whose `main` this file calls, as a thin wrapper of verl's does."""
        for node in self._nodes:
            name = self._full_name(node.func) if isinstance(node, ast.Call) else ""
            if name.endswith(".main") and (file := module_file(name.rpartition(".")[0])):
                return EntryPoint(file)
        return None

    def hydra_argument(self, name: str) -> str | None:
        """Evaluate `config_path` or `config_name` of hydra.main. Raises UnreadableError."""
        call = self.hydra_calls()[0]
        given = dict(zip(("config_path", "config_name"), call.args))
        given |= {each.arg or name: each.value for each in call.keywords}
        try:
            value = self._value(given[name]) if name in given else None
            return None if value is None else str(os.fspath(value))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise UnreadableError from None

    def _full_name(self, node: ast.expr) -> str:
        """Give the dotted name of something imported, or "" for anything else."""
        if isinstance(node, ast.Attribute) and (owner := self._full_name(node.value)):
            return f"{owner}.{node.attr}"
        return self.imports.get(node.id, "") if isinstance(node, ast.Name) else ""

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return self._named(node.id)
        if isinstance(node, ast.Attribute) and node.attr == "__file__":
            return os.fspath(module_file(self._full_name(node.value)))  # type: ignore[arg-type]
        if isinstance(node, ast.Attribute):
            return _member(self._value(node.value), node.attr)
        if isinstance(node, ast.Call) and not node.keywords:
            return self._value(node.func)(*map(self._value, node.args))
        if isinstance(node, ast.Subscript):
            return self._value(node.value)[self._value(node.slice)]
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Div, ast.Add)):
            left, right = self._value(node.left), self._value(node.right)
            return left / right if isinstance(node.op, ast.Div) else left + right
        if isinstance(node, ast.JoinedStr):
            parts = (x.value if isinstance(x, ast.FormattedValue) else x for x in node.values)
            return "".join(str(self._value(part)) for part in parts)
        return ast.literal_eval(node)

    def _named(self, name: str) -> Any:
        """Evaluate a name. A variable can be read only if the file assigns it exactly once."""
        names = (node for node in self._nodes if isinstance(node, ast.Name) and node.id == name)
        if stores := [node for node in names if isinstance(node.ctx, ast.Store)]:
            assignments = (node for node in self._nodes if isinstance(node, ast.Assign))
            [value] = (each.value for each in assignments if each.targets == stores)
            return self._value(value)
        if name not in self.imports:
            return {"__file__": str(self.path), "str": str}[name]
        module, *members = self.imports[name].split(".")
        found = _MODULES[module]
        for member in members:
            found = _member(found, member)
        return found


def _member(owner: Any, name: str) -> Any:
    if name not in _MEMBERS:
        raise UnreadableError
    return getattr(owner, name)


class ConfigError(Exception):
    """A config or an override that Hydra refuses. Its arguments are for `Report.add_missing`."""


def module_file(name: str) -> Path | None:
    """Find a module's file. A folder without __init__.py, such as a checkout, gives None."""
    spec = find_module(name)
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def find_module(name: str) -> ModuleSpec | None:
    """Find a module without running its packages, since importing verl would import torch."""
    parent = name.rpartition(".")[0]
    if parent and not add_empty_package(parent):
        return None
    try:
        return util.find_spec(name)
    except (ImportError, ValueError):
        return None


def add_empty_package(name: str) -> bool:
    """Put an empty stand-in for a package into sys.modules. False if it does not exist."""
    if name not in sys.modules:
        spec = find_module(name)
        if spec is None or spec.submodule_search_locations is None:
            return False
        sys.modules[name] = util.module_from_spec(spec)
    return True


def compose(entry: EntryPoint, arguments: Sequence[str], read: list[str], is_sure: bool) -> Any:
    """Compose the config, and add its files to `read`. None if only the entry point can do that.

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
        if not is_sure:
            return None
        if isinstance(error, MissingConfigException):
            missing = str(error.missing_cfg_file or f"{folder}/{name}")
            raise ConfigError("config", "config", missing, "is not found by Hydra") from None
        said = str(error).strip().partition("\n")[0].rstrip(".")
        if isinstance(error, OverrideParseException):
            said = f"{error.override}: {said}"
        elif not said.startswith(_OVERRIDE_ERRORS):
            return None
        raise ConfigError("override", "an override", "Hydra", f"rejects it: {said}") from None
