"""Read an entry point without running it: the config that it gives Hydra, and what it imports."""

from __future__ import annotations

import ast
import os
import pathlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

# All that may be called or looked up to work out a path. None of these changes anything.
_MODULES = {"os": os, "pathlib": pathlib}
_MEMBERS = (
    *("path", "dirname", "abspath", "realpath", "normpath", "join", "expanduser", "getcwd"),
    *("environ", "getenv", "get", "fspath", "Path", "parent", "parents", "resolve", "absolute"),
    *("joinpath", "with_name", "as_posix", "cwd", "stem"),
)


class UnreadableError(Exception):
    """Only running the entry point would tell."""


class EntryPoint:
    """A Python file. `find_file` gives the file of a module, or None."""

    def __init__(self, path: Path, find_file: Callable[[str], Path | None]) -> None:
        self.path, self.source, self._find_file = path, path.read_bytes(), find_file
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
        """The module whose `main` it calls, as after `from verl.trainer.main_ppo import main`."""
        for node in self._nodes:
            name = self._full_name(node.func) if isinstance(node, ast.Call) else ""
            if name.endswith(".main") and (file := self._find_file(name.rpartition(".")[0])):
                return EntryPoint(file, self._find_file)
        return None

    def hydra_argument(self, name: str) -> str | None:
        """`config_path` or `config_name` of its `hydra.main`. Raises UnreadableError."""
        call = self.hydra_calls()[0]
        given = dict(zip(("config_path", "config_name"), call.args))
        given |= {each.arg or name: each.value for each in call.keywords}
        try:
            value = self._value(given[name]) if name in given else None
            return None if value is None else str(os.fspath(value))
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise UnreadableError from None

    def _full_name(self, node: ast.expr) -> str:
        """Empty unless it starts with something imported."""
        if isinstance(node, ast.Attribute) and (owner := self._full_name(node.value)):
            return f"{owner}.{node.attr}"
        return self.imports.get(node.id, "") if isinstance(node, ast.Name) else ""

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return self._named(node.id)
        if isinstance(node, ast.Attribute) and node.attr == "__file__":
            return os.fspath(self._find_file(self._full_name(node.value)))  # type: ignore[arg-type]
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
        """A variable counts only if the file gives it one value."""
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
