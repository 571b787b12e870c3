"""Send what a trial writes into its scratch folder, and keep what it reads where it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

MODEL = "actor_rollout_ref.model.path"
# The name of a key that says where to write, such as save_path, or a fork's rollout_dump_dir.
_OUTPUT_NAME = re.compile(
    r"(\w+_)?(save|dump|output|logs?(?!_prob)|logging|record|tensorboard)_(\w+_)?(dir|folder|path|file)"
)
# A key that says what to read. Any other may be an output, so it follows into the scratch folder.
_INPUT_KEY = re.compile(
    r"(model|function|cls|module|sampler|datagen|tokenizer)\.path$"
    r"|\.((\w+_)?(train|val|test|eval)_files?|data_(files?|path)|(model|local)_(name_or_)?path)$"
    r"|[._](input_tokenizer|(tokenizer|adapter|config|template|pretrained|input|load|init|ref|base"
    r"|sft|teacher|reward|dist_checkpointing|tool|corpus|index|dataset|prompt)"
    r"(_model|_checkpoint|_ckpt)?_(path|file|dir|folder)s?)$"
)


def outputs(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the keys that name an output, with their paths."""
    for key, value in _leaves(config):
        if value and isinstance(value, str) and _OUTPUT_NAME.fullmatch(key.rpartition(".")[2]):
            yield key, value


def hydra_outputs(hydra: dict[str, Any], folder: str) -> dict[str, Any]:
    """Map each key by which Hydra itself writes a file to a place in `folder`."""
    keys = [key for key, _ in outputs({"hydra": {"callbacks": hydra.get("callbacks")}})]
    for key, value in _leaves({"hydra": hydra}):
        is_log = re.fullmatch(r"hydra\.\w+_logging\.handlers\.[^.]+\.filename", key)
        if is_log and value not in ("/dev/stdout", "/dev/stderr", "/dev/null"):
            keys.append(key)
    return {key: f"{folder}/{key}" for key in ("hydra.run.dir", *keys)} | {
        "hydra.output_subdir": ".hydra"
    }


def kept_inputs(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """Apply `changes` to `config`, and return the old values of input paths that moved too."""
    from omegaconf import OmegaConf

    def values() -> dict[str, Any]:
        found = {
            key: OmegaConf.select(config, key, throw_on_resolution_failure=False) for key in keys
        }
        return {key: _paths(value) for key, value in found.items()}

    keys = [
        key
        for key, written in _leaves(OmegaConf.to_container(config))
        if "${" in str(written) and _INPUT_KEY.search(f".{key}") and key not in changes
    ]
    if MODEL in changes:  # the tokenizer and the critic should follow the run's own model
        OmegaConf.update(config, MODEL, changes[MODEL], force_add=True)
    before = values()
    for key, value in changes.items():
        OmegaConf.update(config, key, value, force_add=True)
    return {key: before[key] for key, now in values().items() if before[key] not in (None, now)}


def _paths(value: Any) -> str | list[str] | None:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        if OmegaConf.is_list(value) and all(isinstance(each, str) for each in value):
            return list(value)
    except OmegaConfBaseException:
        return None
    return value if isinstance(value, str) else None


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if re.fullmatch(r"[\w-]+", str(name)):  # no override can spell another name
            if isinstance(value, dict):
                yield from _leaves(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value
