"""Find a model without the network."""

import os
from contextlib import suppress
from pathlib import Path

from ...protocols.errors import InputError, Problem
from .from_checkpoint import ModelFinder
from .model_metadata import ModelMetadata, known_models


class LocalModels(ModelFinder):
    """Finds a hub's model only if it was given, is known, or has been downloaded."""

    def __call__(self, name: str, revision: str | None = None) -> ModelMetadata:
        is_on_disk = os.path.exists(name)  # noqa: PTH110, as the name may be too long
        if name in self._given or known_model(name) or is_on_disk:
            return super().__call__(name)
        if folder := downloaded(name):
            return super().__call__(str(folder))
        raise InputError(Problem(f"model {name}", "is not on this machine."))


def known_model(name: str) -> ModelMetadata | None:
    models = known_models().values()
    return next((each for each in models if each.model_id.lower() == name.lower()), None)


def downloaded(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # the name is no hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None
