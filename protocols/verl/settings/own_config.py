"""The settings in a config file that a launch names in place of verl's ppo_trainer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...reading.documents import read_document
from ...shell.unknown import UNKNOWN, shown
from ..overrides import Overrides

_VERLS_OWN = "ppo_trainer"
CONFIG_FOLDER_OPTIONS = ("--config-path", "-cp", "--config-dir", "-cd")
_PARENTS_SEARCHED = 4


def own_config(arguments: Iterable[str], folder: Path) -> tuple[dict[str, Any], str]:
    """The file's own keys, and the name of a config that could not be read, if there is one.

    A relative path starts where the job does, which is often above the script's `folder`.
    """
    texts = Overrides(arguments).texts
    name = texts.get("--config-name", _VERLS_OWN).removesuffix(".yaml")
    places = [texts[option] for option in CONFIG_FOLDER_OPTIONS if option in texts]
    starts = [Path(), folder, *list(folder.absolute().parents)[:_PARENTS_SEARCHED]]
    candidates = [start / place for place in places for start in starts] + [folder / "config"]
    if name == _VERLS_OWN:
        return {}, ""
    for path in (candidate / f"{name}.yaml" for candidate in candidates):
        if UNKNOWN not in str(path) and len(str(path)) < 255 and path.is_file():
            return _own_keys(read_document(path))
    return {}, shown(name)


def _own_keys(config: dict[str, Any]) -> tuple[dict[str, Any], str]:
    bases = config.pop("defaults", None)
    names = [str(base) for base in bases] if isinstance(bases, list) else []
    unread = [name for name in names if name not in ("_self_", _VERLS_OWN)]
    if any("megatron" in name for name in unread):
        config["model_engine"] = "megatron"
    return config, ", ".join(unread)
