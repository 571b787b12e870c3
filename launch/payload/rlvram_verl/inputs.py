"""Stand in for a script's launch, and report the verl, models, data and code that it would load.

The arguments are the launch's own, after its interpreter. Nothing of the user's is imported.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # this folder's modules would hide the user's of the same names
    sys.path[0] = sys.path[0].removesuffix("/rlvram_verl")

from rlvram_evidence import answer
from rlvram_fingerprints import PACKAGES, fingerprint, modules_in

from rlvram_verl.launch_config import ConfigError, EntryPoint, compose, find_module, module_file
from rlvram_verl.model_keys import MODEL, Settings

_ENTRY = "the entry point"
_TRAINER_VARIABLE = re.compile("VERL|VLLM|SGLANG|NCCL|TORCH|PYTORCH|NVTE|CUDA|CUBLAS")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_DATA = ("data.train_files", "data.val_files")
_CODE = (
    "custom_reward_function.path",
    "reward.custom_reward_function.path",
    "data.custom_cls.path",
)
# The defaults of verl's config, which another entry point may never load.
_EXAMPLE_DATA, _EXAMPLE_MODEL = "~/data/rlhf/", "~/models/deepseek-llm-7b-chat"
# `models/qwen` has the form of a hub id, but is a path.
_HUB_ID = re.compile(r"(?!(models?|checkpoints?|ckpts?|outputs?)/)\w[\w.-]*/\w[\w.-]*")


class Report:
    """What was found, with its fingerprint, and what is missing."""

    def __init__(self) -> None:
        self.found: dict[str, dict[str, Any]] = {}
        self.missing: list[dict[str, str]] = []
        self.to_download: dict[str, dict[str, Any]] = {}
        self.version = ""
        self.settings: dict[str, dict[str, Any]] = {}
        self.has_unseen_config = False

    def add(self, name: str, kind: str, paths: Sequence[Path]) -> None:
        texts = [str(path.absolute()) for path in paths]
        if digest := fingerprint(kind, texts):
            self.found[name] = {"kind": kind, "paths": texts, "fingerprint": digest}
        else:
            self.add_missing(kind, name, ", ".join(texts), "cannot be read")

    def add_missing(self, kind: str, name: str, given: str, fault: str = "does not exist") -> None:
        self.missing.append({"kind": kind, "name": name, "given": given, "fault": fault})

    def add_files(self, key: str, kind: str, names: Sequence[str]) -> None:
        paths = [_path(name) for name in names if "://" not in name]
        absent = [path for path in paths if not os.path.exists(path)]  # noqa: PTH110
        for path in absent:
            self.add_missing(kind, key, str(path))
        if paths and not absent:
            self.add(key, kind, paths)

    def add_model(self, key: str, name: str, needs_weights: bool, is_part: bool = False) -> None:
        """Add a model's folder or hub id. With `is_part`, it holds only a config or a tokenizer."""
        folder = _path(name)
        needed = "adapter_config.json" if "adapter" in key else "config.json"
        cached = _hub_cache() / f"models--{name.replace('/', '--')}"
        if os.path.exists(folder if is_part else folder / needed):  # noqa: PTH110
            self.add(key, "model", [folder])
            weights = (x for x in folder.glob("*") if x.suffix in _WEIGHT_SUFFIXES and x.is_file())
            if needs_weights and key in self.found and not any(weights):
                self.add_missing("model", key, str(folder), "has no weights")
        elif os.path.isdir(folder):  # noqa: PTH112
            self.add_missing("model", key, str(folder), f"has no {needed}")
        elif os.path.isfile(cached / "refs" / "main"):  # noqa: PTH113
            self.add(key, "hub model", [cached])
        elif _HUB_ID.fullmatch(name) and not os.path.lexists(name.split("/")[0]):
            is_offline = _is_on("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
            if is_offline and not _is_on("VERL_USE_MODELSCOPE"):
                fault = f"is no folder, is not in the cache {cached.parent}"
                self.add_missing("hub model", key, name, f"{fault}, and the hub is set offline")
            else:
                self.to_download[key] = {"kind": "hub model", "paths": [str(cached)], "id": name}
        elif "://" not in name:
            self.add_missing("model", key, str(folder))

    def add_if_there(self, key: str, name: str) -> None:
        """Add a path that may not be an input, if it exists and is not the working folder."""
        path, here = _path(name.removeprefix("file://")), Path.cwd()
        is_held = any(str(path) in each["paths"] for each in self.found.values())
        if not is_held and os.path.exists(path) and path.resolve() not in (here, *here.parents):  # noqa: PTH110
            kind = "model" if os.path.isfile(path / "config.json") else "other"  # noqa: PTH113
            if digest := fingerprint(kind, [str(path)]):
                self.found[key] = {"kind": kind, "paths": [str(path)], "fingerprint": digest}


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def _is_on(*variables: str) -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "on", "yes", "true") for name in variables)


def _hub_cache() -> Path:
    """Find the hub's cache as huggingface_hub does, which the launch's Python may lack."""
    for variable, below in (
        *(("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("TRANSFORMERS_CACHE", "")),
        *(("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")),
    ):
        if folder := os.environ.get(variable):
            return _path(folder) / below
    return _path("~/.cache/huggingface/hub")


def _add_software(report: Report, words: Sequence[str]) -> Path | None:
    """Add verl, the entry point and the engines to the report. Returns the entry point's file."""
    is_module = words[0] == "-m"
    name = words[1] if is_module else words[0]
    # Search for modules as Python would for the real launch.
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path[0] = str(Path.cwd() if is_module else Path(name).resolve().parent)
    entry = (module_file(f"{name}.__main__") or module_file(name)) if is_module else _path(name)
    entry = entry if entry and entry.is_file() else None
    verl = module_file("verl")
    if verl:
        report.add("verl", "verl", [verl.parent])
        version = verl.parent / "version" / "version"
        report.version = version.read_text().strip() if version.is_file() else ""
    elif not (entry and b"sys.path" in entry.read_bytes()):  # which may add verl
        report.add_missing("verl", "verl", sys.executable, "cannot import verl")
    if entry and not (verl and verl.parent in entry.parents):
        top = _places(name.partition(".")[0]) if is_module else []
        report.add(_ENTRY, "code", top or [entry])
        _add_imported(report, entry, seen={"verl", name.partition(".")[0] if top else ""})
    elif not entry and (verl or not name.startswith("verl.")):
        report.add_missing("entry", _ENTRY, name, f"is not found by {sys.executable}")
    if installed := {file.parents[1] for file in map(module_file, PACKAGES) if file}:
        report.add("torch or an engine", "packages", sorted(installed))
    return entry


def _places(name: str) -> list[Path]:
    """The folders of a top-level package, or the file of a module."""
    if not (spec := find_module(name)):
        return []
    files = [spec.origin] if spec.has_location and spec.origin else []
    return list(map(Path, dict.fromkeys(spec.submodule_search_locations or files)))


def _add_imported(report: Report, file: Path, seen: set[str]) -> None:
    """The project's own modules and packages that the file imports."""
    roots = Path.cwd(), Path(sys.path[0])
    for imported in EntryPoint(file).imports.values():
        name = imported.partition(".")[0]
        places = [] if name in seen else _places(name)
        seen.add(name)
        own = [path for path in places if path.parent in roots or path.parent.parent in roots]
        if own and name not in PACKAGES:
            report.add(f"the module {name}", "code", own)
            if own[0].is_file():
                _add_imported(report, own[0], seen)


def _composes_plainly(report: Report, entry: EntryPoint) -> bool:
    """Whether we can compose the config: no user code registers configs or changes argv."""
    paths = (Path(x) for f in report.found.values() if f["kind"] == "code" for x in f["paths"])
    files = (file for path in paths for file in (modules_in(path) if path.is_dir() else [path]))
    if re.search(rb"ConfigStore|\bargv\b|parse_known_args", entry.source):
        return False
    return not any(b"ConfigStore" in file.read_bytes() for file in filter(Path.is_file, files))


def _add_config(report: Report, entry: EntryPoint, arguments: Sequence[str], is_sure: bool) -> Any:
    read: list[str] = []
    try:
        config = compose(entry, arguments, read, is_sure)
    except ConfigError as error:
        report.add_missing(*error.args)
        return None
    report.has_unseen_config = config is None and _ENTRY in report.found
    libraries = {file.parent for file in map(module_file, ("verl", "hydra")) if file}
    libraries = {folder.resolve() for folder in libraries}
    for path in dict.fromkeys(Path(name).resolve() for name in list(read)):
        if not libraries.intersection(path.parents):
            report.add(f"the config {path}", "config", [path])
    return config


def _add_models(report: Report, settings: Settings, is_sure: bool, skip: Sequence[str]) -> None:
    verl = Path(report.found["verl"]["paths"][0]) if "verl" in report.found else None
    for key, reads_weights in settings.models(verl):
        name = None if key in skip else settings.get(key)
        if name and (_ENTRY not in report.found or name != _EXAMPLE_MODEL):
            report.add_model(key, str(name), needs_weights=is_sure and reads_weights)
        elif name == "" and key == MODEL:
            report.add_missing("empty", key, "its value", "is empty")
    for key in settings.model_part_keys():
        name = settings.get(key)
        if name and name not in (settings.get(MODEL), _EXAMPLE_MODEL):
            report.add_model(key, str(name), needs_weights=False, is_part=True)
    for key in settings.checkpoint_keys():
        if name := settings.get(key):
            report.add_files(key, "checkpoint", [str(name)])


def _add_data(report: Report, settings: Settings, is_sure: bool) -> None:
    is_verl_entry, has_own_class = _ENTRY not in report.found, settings.get("data.custom_cls.path")
    for key in _DATA:
        if (given := settings.get(key)) is None:
            continue
        names = [str(given)] if isinstance(given, (str, int, float)) else list(map(str, given))
        is_needed = is_sure and not has_own_class and (is_verl_entry or key == _DATA[0])
        if is_needed and not (names and all(names)):
            report.add_missing("empty", key, "its value", "is empty")
        if not is_verl_entry:
            names = [name for name in names if not name.startswith(_EXAMPLE_DATA)]
        if has_own_class:  # it may take names that are no files
            names = [name for name in names if name.startswith(("/", "~", ".")) or "." in name]
        report.add_files(key, "data", list(filter(None, names)))


def _add_other_paths(report: Report, settings: Settings, skip: Sequence[str]) -> None:
    for key in _CODE:
        if name := settings.get(key):
            report.add_files(key, "code", [str(name).removeprefix("file://")])
    replaced = [settings.get(key) for key in skip]
    for key in settings.other_path_keys():
        name = settings.get(key)
        if name and isinstance(name, str) and name not in replaced:
            report.add_if_there(key, name)


def main() -> None:
    """Print the report. RLVRAM_INPUTS holds the protocol's `overrides`, and the keys to `skip`."""
    words, report = sys.argv[1:], Report()
    protocol = json.loads(os.environ.get("RLVRAM_INPUTS", "{}"))
    arguments = [*words[2 if words[0] == "-m" else 1 :], *protocol.get("overrides", ())]
    config, is_sure, skip = None, False, protocol.get("skip", ())
    if file := _add_software(report, words):
        entry = EntryPoint(file)
        is_sure = _composes_plainly(report, entry)
        config = _add_config(report, entry, arguments, is_sure)
        is_sure &= config is not None or _ENTRY not in report.found
    settings = Settings(config, arguments)
    _add_models(report, settings, is_sure, skip)
    _add_data(report, settings, is_sure)
    _add_other_paths(report, settings, skip)
    variables = {name: os.environ[name] for name in os.environ if _TRAINER_VARIABLE.match(name)}
    report.settings = {
        "arguments": settings.arguments,
        "config": settings.composed,
        "variables": variables,
    }
    answer(vars(report))


if __name__ == "__main__":
    main()
