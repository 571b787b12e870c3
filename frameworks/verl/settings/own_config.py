"""The YAML files that a launch reads, found and merged as Hydra would.

Hydra itself cannot do this here: it imports the packages on its search path, and it stops at the
first file that is missing, while verl need not be installed where a script is read.
"""

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from ....protocols.errors import InputError, Problem
from ....protocols.reading.documents import parse_document
from ....protocols.reading.encoding import read_bytes
from ....shell.unknown import MARK, UNKNOWN, shown
from ..keys import STRATEGY, strategy_of
from ..overrides import Overrides
from .values import flattened

_VERLS_OWN = "ppo_trainer"
_MOST_FILES = 200
_UNKNOWN_IN_YAML = "rlvram_unknown"  # stands for UNKNOWN, which YAML cannot hold
_ENGINE = re.compile("megatron|veomni|torchtitan")
_ASYNC = re.compile(r"(fully_async|one_step_off)_ppo_(megatron_)?trainer")
# The configs that come with verl. They do not count as missing when verl itself is not found.
_OF_VERL = re.compile(
    rf"(_generated_)?ppo_(({_ENGINE.pattern})_)?trainer|legacy_reward_impl|data/legacy_data"
    r"|(actor|ref|critic|reward_model|model_engine|engine|optim)/\w+|model/hf_model"
    r"|(?P<group>rollout|reward|distillation|transfer_queue|profiler|npu_profile)/(?P=group)"
    r"|algorithm/rollout_correction"
)
_PACKAGE_HEADER = re.compile(rb"\A(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")
_PARENTS_SEARCHED = 4
_parse_once = lru_cache(maxsize=256)(parse_document)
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
    def verl_version(self) -> str | None:
        """The version that this copy of verl states."""
        try:
            text = (self.verl / "version" / "version").read_text().strip() if self.verl else ""
        except (OSError, ValueError):
            return None
        return text if re.fullmatch(r"\d+\.\d[\w.+]{0,40}", text) else None

    @cached_property
    def _entry_file(self) -> Path | None:
        name = self.entry if self.entry.endswith(".py") else f"{self.entry.replace('.', '/')}.py"
        found = _existing(root / name for root in self._roots) if self.entry else []
        return found[0] if found else None

    @property
    def is_entry_missing(self) -> bool:
        is_verls = re.search(r"(^|/)verl[./]trainer[./]main_ppo", self.entry)
        return not (self._entry_file or is_verls or self.entry in ("", *_VERLS_DEFAULTS))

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


@dataclass
class OwnConfig:
    """What a launch's YAML files hold, by dotted key. Its arguments are not among them."""

    keys: dict[str, str] = field(default_factory=dict)
    users_keys: dict[str, str] = field(default_factory=dict)  # those set outside the verl package
    verls_keys: dict[str, str] = field(default_factory=dict)  # those set inside it
    files: list[Path] = field(default_factory=list)  # without those of an installed verl
    missing: list[str] = field(default_factory=list)
    lacks_verls: bool = False  # it builds on a config of verl's, and verl was not found
    is_guessed: bool = False  # the entry point, which names the config, was not found
    verl_version: str | None = None  # of the project's own copy of verl, or one on PYTHONPATH


def own_config(overrides: Overrides, places: Places) -> OwnConfig:
    """Find and merge the YAML files of a launch that has these arguments."""
    texts = overrides.texts
    default_path, default_name = places.config_of_entry()
    name = (texts.get("--config-name") or default_name or _VERLS_OWN).removesuffix(".yaml")
    path = texts.get("--config-path", texts.get("-cp", default_path))
    folders = places.config_folders(path)
    folders += [places.folder / texts[key] for key in ("--config-dir", "-cd") if key in texts]
    reader = _Reader(places, folders, dict(texts))
    config, existing = reader.config, {}
    is_elsewhere = path and path.startswith("/") and "verl/trainer/config" not in path
    if is_elsewhere and not reader.find(name, also_in_verl=False):
        config.missing.append(f"{shown(name)}.yaml")
    reader.read(name, "")
    for each in overrides.entries:  # as in +experiment=small
        group, _, package = each.key.partition("@")
        if not each.argument.startswith("+"):
            existing[each.key] = each.value or ""
        elif reader.find(f"{group}/{each.value}"):
            reader.read(f"{group}/{each.value}", package or group.replace("/", "."), bool(package))
    config.is_guessed = "--config-name" not in texts and places.is_entry_missing
    config.verl_version = places.verl_version
    is_fsdp = strategy_of(config.keys | existing) == "fsdp"
    if is_fsdp and strategy_of(texts) != "fsdp" and not (config.missing or config.is_guessed):
        # Adding another engine's key with + does not choose that engine.
        config.keys[STRATEGY] = config.users_keys[STRATEGY] = "fsdp"
    return config


class _Reader:
    """Merges configs by their `defaults` lists. `choices` holds each group's chosen option."""

    def __init__(self, places: Places, folders: list[Path], choices: dict[str, str]) -> None:
        self.config, self._places, self._folders = OwnConfig(), places, folders
        self._choices, self._count = choices, 0

    def find(self, name: str, also_in_verl: bool = True) -> tuple[Path, bytes] | None:
        verl = self._places.verl
        verls = [verl / "trainer" / "config"] if verl and also_in_verl else []
        for folder in [*self._folders, *verls]:
            path = Path(os.path.normpath(folder / f"{name}.yaml"))
            if UNKNOWN in str(path):
                continue
            if (text := self._places.written_text(path)) is not None:
                return path, MARK.sub(_UNKNOWN_IN_YAML, text).encode()
            if os.path.isfile(path):  # noqa: PTH113, as the name may be too long
                return path, read_bytes(path)
        return None

    def read(self, name: str, package: str, is_placed: bool = False) -> None:
        """Merge a config under the key `package`. Unless `is_placed`, its header may move it."""
        self._count += 1
        if self._count > _MOST_FILES:
            cause = f"is among more than {_MOST_FILES} configs that include each other."
            raise InputError(Problem(shown(name), cause, "correct their `defaults` lists."))
        if not (found := self.find(name)):
            self._note_missing(name, package)
            return
        path, content = found
        document = dict(_parse_once(content, path, allow_empty=True))
        if not is_placed and (header := _PACKAGE_HEADER.match(content)):
            package = _joined("", header[1].decode().replace("_group_", package))
        listed = document.pop("defaults", None)
        defaults = listed if isinstance(listed, list) else []
        leaves = flattened(document, f"{package}." if package else "").items()
        own = {key: text.replace(_UNKNOWN_IN_YAML, UNKNOWN) for key, text in leaves}
        if self._count == 1:
            search = self._choices.get("hydra.searchpath", own.get("hydra.searchpath", ""))
            self._folders += self._places.searched_folders(search)
        verl = self._places.verl
        if verl and path.is_relative_to(verl):
            if not any(verl.parent.glob("verl-*.dist-info")):  # pip did not install it
                self.config.files.append(path)
        elif self._places.written_text(path) is None:
            self.config.files.append(path)
        group = name.rpartition("/")[0] if self._count > 1 else ""
        entries = list(_entries(defaults))
        for words, key, option in entries:
            if "override" in words:
                self._choices.setdefault(_choice_key(key, group, package), str(option))
        for words, key, option in entries:
            if key == "_self_":
                self._add(own, path)
            elif "override" not in words and not key.lstrip("/").startswith("hydra/"):
                self._include(key, option, group, package, "optional" in words)
        if "_self_" not in defaults:
            self._add(own, path)

    def _include(self, key: str, option: Any, group: str, package: str, is_optional: bool) -> None:
        target, is_placed, place = key.partition("@")
        if option is None:  # a config by its path, in place of a group's option
            target, _, option = target.rpartition("/")
            target = target or ("/" if key.startswith("/") else "")
        else:
            option = self._choices.setdefault(_choice_key(key, group, package), option)
        inner = _joined(package, place if is_placed else target.strip("/").replace("/", "."))
        folder = os.path.normpath(Path("/", group, target)).lstrip("/")
        option = str(option)
        option = re.sub(r"\$\{([\w/@.]+)\}", lambda m: str(self._choices.get(m[1], m[0])), option)
        for each in re.findall(r"""[^][,\s'"]+""", option):
            name = f"{folder}/{each}".lstrip("/").removesuffix(".yaml")
            if each != "null" and (self.find(name) or not is_optional):
                self.read(name, inner, bool(is_placed))

    def _add(self, keys: dict[str, str], path: Path) -> None:
        # A value, such as `${...}`, replaces a whole section of an earlier file.
        sections = {key.rpartition(".")[0] for key in self.config.keys}
        if replaced := tuple(f"{key}." for key in keys.keys() & sections):
            self.config.keys = {
                key: text for key, text in self.config.keys.items() if not key.startswith(replaced)
            }
        self.config.keys |= keys
        if not (self._places.verl and path.is_relative_to(self._places.verl)):
            self.config.users_keys |= keys
            return
        self.config.verls_keys |= keys
        if keys.get(STRATEGY, "fsdp") in _ENGINE.pattern.split("|"):
            self.config.users_keys["model_engine"] = keys[STRATEGY]

    def _note_missing(self, name: str, package: str) -> None:
        """Record a config that was not found, and the engine that its name implies."""
        config = self.config
        is_async = _ASYNC.fullmatch(name) and self._places.entry.startswith("verl.")
        if (is_async or _OF_VERL.fullmatch(name)) and not self._places.verl:
            config.lacks_verls = True
        elif (file := f"{shown(name)}.yaml") not in config.missing:
            config.missing.append(file)
        if is_async:
            config.keys |= {"rollout.nnodes": "1", "rollout.n_gpus_per_node": "8"}
        named = _ENGINE.search(name)
        engine = self._choices.get("model_engine") or (named and named[0])
        if engine and engine != "dp" and STRATEGY.startswith(package):
            config.keys[STRATEGY] = config.users_keys["model_engine"] = engine


def _entries(defaults: list[Any]) -> Iterator[tuple[list[str], str, Any]]:
    """Each entry's keywords, its group or path with any `@package`, and its option."""
    for entry in defaults:
        if not isinstance(entry, dict):
            yield [], str(entry), None
            continue
        for text, option in entry.items():
            *words, key = text.split() or [""]
            yield words, key, "null" if option is None else option


def _choice_key(key: str, group: str, package: str) -> str:
    """How an override names this entry: by its group, and by its package if that differs."""
    target, is_placed, place = key.partition("@")
    folder = os.path.normpath(Path("/", group, target)).lstrip("/")
    inner = _joined(package, place if is_placed else target.strip("/").replace("/", "."))
    return folder if inner == folder.replace("/", ".") else f"{folder}@{inner}"


def _joined(package: str, inner: str) -> str:
    """The dotted key of a package inside another, with Hydra's _global_ and _here_ applied."""
    whole = f"{package}.{inner}".rpartition("_global_")[2]
    return ".".join(name for name in whole.split(".") if name not in ("", "_here_"))
