"""Find on this machine the release of verl and the model that a script will use."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....estimate.metadata.from_checkpoint import ModelFinder
from ....estimate.metadata.model_metadata import ModelMetadata, known_models
from ....frameworks.verl.keys import COLUMN_KEYS, MODEL
from ....frameworks.verl.launched import model_config
from ....frameworks.verl.scripts.installed import installed_version
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....protocols.errors import InputError, Problem
from ....protocols.reading.encoding import expand_home
from ....slurm.site import Site


class ModelShape(NamedTuple):
    """What limits the settings of a model. A value that was not found is None."""

    context_tokens: int | None = None
    attention_heads: int | None = None
    key_value_heads: int | None = None
    model_type: str | None = None


class LocalModels(ModelFinder):
    """Finds a hub's model only if it is known or downloaded, as drafting uses no network."""

    def __call__(self, name: str, revision: str | None = None) -> ModelMetadata:
        if _known_model(name) or os.path.exists(name):  # noqa: PTH110, as it may be too long
            return super().__call__(name)
        if folder := _downloaded(name):
            return super().__call__(str(folder))
        raise InputError(Problem(f"model {name}", "is not on this machine."))


def find_model_shape(script: Script, model_id: str | None = None) -> ModelShape:
    """Read the sizes of the script's model, or of `model_id`. It need not be predictable."""
    settings = script_settings(script)
    name = model_id or settings.text(COLUMN_KEYS["model_id"][0]) or ""
    beside = (script.folder if model_id else script.launch_folder or script.folder).absolute()
    config = model_config(beside / expand_home(name)) if name else {}
    if name and not config and (known := _known_model(name)):
        config = vars(known)
    elif name and not config and (folder := _downloaded(name)):
        config = model_config(folder)

    def size(key: str) -> int | None:
        if (overridden := f"{MODEL}.override_config.{key}") in settings.values:
            return settings.count(overridden)
        value = config.get(key)
        return value if type(value) is int and value > 0 else None

    heads, model_type = size("num_attention_heads"), config.get("model_type")
    return ModelShape(
        size("max_position_embeddings"),
        heads,
        size("num_key_value_heads") or heads,
        model_type if isinstance(model_type, str) else None,
    )


def find_verl_version(script: Script, site: Site) -> str | None:
    """Read the version of the verl that the script would import at this site, if files tell it."""
    if site.container or site.wrapper or site.setup:  # these bring an environment of their own
        return script_settings(script).config.verl_version
    return installed_version(script, site.python)


def _known_model(name: str) -> ModelMetadata | None:
    models = known_models().values()
    return next((each for each in models if each.model_id.lower() == name.lower()), None)


def _downloaded(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # the name is no hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None
