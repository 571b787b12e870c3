"""Stand in for a script's launch, and report the verl, models, data and code that it would load.

The arguments are the launch's own, after its interpreter. Nothing of the user's is imported.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlvram_evidence import answer
from rlvram_fingerprints import PACKAGES, fingerprint
from rlvram_launch_config import MissingConfigError, compose, find_module

_MODEL = "actor_rollout_ref.model.path"
_DATA = ("data.train_files", "data.val_files")
_CODE = (
    "custom_reward_function.path",
    "reward.custom_reward_function.path",
    "data.custom_cls.path",
)
# The defaults of verl's config, which another entry point may never load.
_VERLS_EXAMPLE_DATA, _VERLS_EXAMPLE_MODEL = "~/data/rlhf/", "~/models/deepseek-llm-7b-chat"
# `models/qwen` has the form of a hub id, but is a path.
_HUB_ID = re.compile(r"(?!(models?|checkpoints?|ckpts?|outputs?)/)\w[\w.-]*/\w[\w.-]*")


class Settings:
    """The launch's settings: its composed config, or else its arguments alone."""

    def __init__(self, config: Any, arguments: Sequence[str]) -> None:
        self._config = config
        pairs = (word.lstrip("+").partition("=") for word in arguments)
        self._texts = {key: text.strip("'\"") for key, _, text in pairs}

    def get(self, key: str) -> Any:
        """None if it is unset, or if only the trainer can resolve it."""
        if self._config is None:
            text = self._texts.get(key, "null")
            if text == "null" or "${" in text:
                return None
            if text.startswith("["):
                return [name for name in re.split(r"""\s*[][,'"]\s*""", text) if name]
            return {"true": True, "false": False}.get(text.lower(), text)
        from omegaconf import OmegaConf

        return OmegaConf.select(self._config, key, throw_on_resolution_failure=False)

    def model_keys(self) -> Iterator[str]:
        yield from (_MODEL, "actor_rollout_ref.model.lora_adapter_path")
        has_critic = self.get("critic.enable")
        if has_critic or (has_critic is None and self.get("algorithm.adv_estimator") == "gae"):
            yield "critic.model.path"
        if self.get("reward_model.enable") or self.get("reward.reward_model.enable"):
            keys = ("reward_model.model.path", "reward.reward_model.model_path")
            yield next(filter(self.get, keys), keys[0])
        if self.get("distillation.enabled"):
            teachers = "distillation.teacher_models"
            for name in self.get(teachers) or ["teacher_model"]:
                yield f"{teachers}.{name}.model_path"


class Report:
    """What was found, with its fingerprint, and what is missing."""

    def __init__(self) -> None:
        self.found: dict[str, dict[str, Any]] = {}
        self.missing: list[dict[str, str]] = []
        self.to_download: dict[str, dict[str, Any]] = {}
        self.version = ""

    def add(self, name: str, kind: str, paths: Sequence[Path]) -> None:
        texts = [str(path.absolute()) for path in paths]
        if digest := fingerprint(kind, texts):
            self.found[name] = {"kind": kind, "paths": texts, "fingerprint": digest}
        else:
            self.lacks(kind, name, ", ".join(texts), "cannot be read")

    def lacks(self, kind: str, name: str, given: str, fault: str = "does not exist") -> None:
        self.missing.append({"kind": kind, "name": name, "given": given, "fault": fault})

    def add_files(self, key: str, kind: str, names: Sequence[str]) -> None:
        paths = [_path(name) for name in names if "://" not in name]
        absent = [path for path in paths if not os.path.exists(path)]  # noqa: PTH110
        for path in absent:
            self.lacks(kind, key, str(path))
        if paths and not absent:
            self.add(key, kind, paths)

    def add_model(self, key: str, name: str) -> None:
        folder = _path(name)
        needed = "adapter_config.json" if "adapter" in key else "config.json"
        cached = _hub_cache() / f"models--{name.replace('/', '--')}"
        if os.path.isfile(folder / needed):  # noqa: PTH113
            self.add(key, "model", [folder])
        elif os.path.isdir(folder):  # noqa: PTH112
            self.lacks("model", key, str(folder), f"has no {needed}")
        elif os.path.isfile(cached / "refs" / "main"):  # noqa: PTH113
            self.add(key, "hub model", [cached])
        elif _HUB_ID.fullmatch(name) and not os.path.lexists(name.split("/")[0]):
            self._add_download(key, name, cached)
        elif "://" not in name:
            self.lacks("model", key, str(folder))

    def _add_download(self, key: str, name: str, cached: Path) -> None:
        if _is_on("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") and not _is_on("VERL_USE_MODELSCOPE"):
            fault = f"is no folder, is not in the cache {cached.parent}, and the hub is set offline"
            self.lacks("hub model", key, name, fault)
        else:
            self.to_download[key] = {"kind": "hub model", "paths": [str(cached)], "id": name}


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def _is_on(*variables: str) -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "on", "yes", "true") for name in variables)


def _hub_cache() -> Path:
    """As huggingface_hub finds it, which the launch's Python may lack."""
    for variable, below in (
        *(("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("TRANSFORMERS_CACHE", "")),
        *(("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")),
    ):
        if folder := os.environ.get(variable):
            return _path(folder) / below
    return _path("~/.cache/huggingface/hub")


def _module_file(name: str) -> Path | None:
    """A folder without __init__.py, such as a checkout named verl, is no module."""
    spec = find_module(name)
    return Path(spec.origin) if spec and spec.origin else None


def _add_software(report: Report, words: Sequence[str]) -> Path | None:
    """Returns the entry point's file."""
    is_module = words[0] == "-m"
    name = words[1] if is_module else words[0]
    # As Python would have started it.
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path[0] = str(Path.cwd() if is_module else Path(name).resolve().parent)
    entry = (_module_file(f"{name}.__main__") or _module_file(name)) if is_module else _path(name)
    entry = entry if entry and entry.is_file() else None
    verl = _module_file("verl")
    if verl:
        report.add("verl", "verl", [verl.parent])
        version = verl.parent / "version" / "version"
        report.version = version.read_text().strip() if version.is_file() else ""
    elif not (entry and b"sys.path" in entry.read_bytes()):  # else it may find its own
        report.lacks("verl", "verl", sys.executable, "cannot import verl")
    if entry and not (verl and verl.parent in entry.parents):
        # A project's trainer lies beside its entry point, unless that is among loose files.
        in_package = is_module and "." in name
        report.add("the entry point", "code", [entry.parent if in_package else entry])
    elif not entry and (verl or not name.startswith("verl.")):
        report.lacks("entry", "the entry point", name, f"is not found by {sys.executable}")
    if installed := {file.parents[1] for file in map(_module_file, PACKAGES) if file}:
        report.add("torch or an engine", "packages", sorted(installed))
    return entry


def _add_config(report: Report, entry: Path, arguments: Sequence[str]) -> Any:
    read: list[str] = []
    try:
        config = compose(entry, arguments, read)
    except MissingConfigError as error:
        report.lacks("config", "config", str(error), "is not found by Hydra")
        return None
    libraries = {file.parent for file in map(_module_file, ("verl", "hydra")) if file}
    libraries = {folder.resolve() for folder in libraries}
    for path in dict.fromkeys(Path(name).resolve() for name in list(read)):
        if not libraries.intersection(path.parents):
            report.add(f"the config {path}", "config", [path])
    return config


def _add_settings(report: Report, settings: Settings, is_verls_entry: bool, skip: Any) -> None:
    for key in settings.model_keys():
        name = None if key in skip else settings.get(key)
        if name and (is_verls_entry or name != _VERLS_EXAMPLE_MODEL):
            report.add_model(key, str(name))
        elif name == "" and key == _MODEL:
            report.lacks("model", key, "its value", "is empty")
    for key in _DATA:
        given = settings.get(key) or []
        names = [str(given)] if isinstance(given, (str, int, float)) else list(map(str, given))
        if not is_verls_entry:
            names = [name for name in names if not name.startswith(_VERLS_EXAMPLE_DATA)]
        if settings.get("data.custom_cls.path"):  # it may take names that are no files
            names = [name for name in names if name.startswith(("/", "~", ".")) or "." in name]
        report.add_files(key, "data", names)
    for key in _CODE:
        if name := settings.get(key):
            report.add_files(key, "code", [str(name).removeprefix("file://")])


def main() -> None:
    """RLVRAM_INPUTS holds the protocol's `overrides`, and the keys to `skip` as it sets them."""
    words, report = sys.argv[1:], Report()
    protocol = json.loads(os.environ.get("RLVRAM_INPUTS", "{}"))
    entry = _add_software(report, words)
    arguments = [*words[2 if words[0] == "-m" else 1 :], *protocol.get("overrides", ())]
    config = _add_config(report, entry, arguments) if entry else None
    is_verls_entry = "the entry point" not in report.found
    _add_settings(report, Settings(config, arguments), is_verls_entry, protocol.get("skip", ()))
    answer(vars(report))


if __name__ == "__main__":
    main()
