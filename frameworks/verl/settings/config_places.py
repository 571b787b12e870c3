"""Where a launch finds its entry point, its verl and its configs. Nothing is imported."""

import ast
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ....protocols.reading.encoding import read_bytes
from ....shell.unknown import UNKNOWN

_PARENTS_SEARCHED = 4
# The configs of verl's other entry points, for when verl itself is not found.
_VERLS_DEFAULTS = {
    "verl.experimental.fully_async_policy.fully_async_main": "fully_async_ppo_trainer",
    "verl.experimental.one_step_off_policy.main_ppo": "one_step_off_ppo_trainer",
}


@dataclass(frozen=True)
class Places:
    """The folders from which a launch reads its code and configs, as far as its script tells."""

    folder: Path  # the working folder of the launch
    script_folder: Path
    entry: str = ""  # a module or a file
    python_path: str = ""
    written_text: Callable[[Path], str | None] = lambda _: None  # of a file that the script writes

    @cached_property
    def _roots(self) -> list[Path]:
        """Where to look for modules: first as Python would, then where projects usually are."""
        listed = [self.folder / name for name in self.python_path.split(os.pathsep)]
        near = [self.script_folder, *list(self.script_folder.parents)[:_PARENTS_SEARCHED]]
        roots = [self.folder, *listed, *near, self.folder / "verl"]
        return [root for root in dict.fromkeys(roots) if UNKNOWN not in str(root)]

    @cached_property
    def verl(self) -> Path | None:
        """The package's folder, if it is the project's own or on PYTHONPATH."""
        configs = _existing(root / "verl" / "trainer" / "config" for root in self._roots)
        return Path(os.path.normpath(configs[0])).parents[1] if configs else None

    @cached_property
    def _entry_file(self) -> Path | None:
        name = self.entry if self.entry.endswith(".py") else f"{self.entry.replace('.', '/')}.py"
        found = _existing(root / name for root in self._roots) if self.entry else []
        return found[0] if found else None

    @property
    def is_entry_missing(self) -> bool:
        is_verls = re.search(r"(^|/)verl[./]trainer[./]main_ppo", self.entry)
        return not (self._entry_file or is_verls or self.entry in ("", *_VERLS_DEFAULTS))

    def is_users(self, path: Path) -> bool:
        """False for a file that the script writes, and for one of a verl that pip installed."""
        if self.verl and path.is_relative_to(self.verl):
            return not any(self.verl.parent.glob("verl-*.dist-info"))
        return self.written_text(path) is None

    def config_of_entry(self) -> tuple[str | None, str | None]:
        """The config's folder and name, from the entry point's call of `hydra.main`."""
        if not self._entry_file:
            return None, _VERLS_DEFAULTS.get(self.entry)
        try:
            nodes = ast.walk(ast.parse(read_bytes(self._entry_file)))
        except (SyntaxError, ValueError, RecursionError):  # it may be for a newer Python
            return None, None
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hydra.main":
                given = dict(zip(("config_path", "config_name"), node.args, strict=False))
                given |= {each.arg or "": each.value for each in node.keywords}
                return _literal(given.get("config_path")), _literal(given.get("config_name"))
        return None, None

    def config_folders(self, path: str | None) -> list[Path]:
        """Hydra's config folder, relative to the entry point. Without that, the likely folders."""
        if path and "://" in path:
            return self.searched_folders(path)
        if self._entry_file:
            return [self._entry_file.parent / ("config" if path is None else path)]
        if path is None and not self.is_entry_missing:
            return []
        return [*(root / path for root in self._roots if path), self.script_folder / "config"]

    def searched_folders(self, search_path: str) -> list[Path]:
        """The folders of a `hydra.searchpath`, given as text."""
        text = re.sub(r"\$\{oc\.env:PWD\}", ".", search_path)
        folders = []
        for scheme, name in re.findall(r"""(?:(\w+)://)?([^][,\s'"]+)""", text):
            if scheme == "pkg":
                folders += _existing(root / name.replace(".", "/") for root in self._roots)[:1]
            else:
                folders.append(self.folder / name)
        return folders


def _existing(paths: Iterable[Path]) -> list[Path]:
    return list(filter(os.path.exists, paths))  # Path.exists raises for a very long name


def _literal(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
