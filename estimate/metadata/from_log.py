"""The sizes of a run's models, from what its log prints of them. Nothing here uses the network."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...frameworks.verl.log_facts import LoggedFacts
from ...protocols.errors import InputError
from ...protocols.reading.validation import validate
from .from_checkpoint import find_metadata
from .from_config import describe
from .local_models import known_model
from .model_metadata import ModelMetadata, known_models

_SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
_ROUNDING = 0.00501  # verl prints two decimals
_ENCODER_ERROR = 0.01  # of the whole model, where a tower is estimated from its config
_SCALES = {"M": 1e6, "B": 1e9}


class ModelPaths(NamedTuple):
    """Each role's model in a run's settings, or "" if it is not set."""

    actor: str
    reference: str
    critic: str
    reward: str


def logged_models(
    facts: LoggedFacts, paths: ModelPaths
) -> tuple[dict[str, ModelMetadata], list[str]]:
    """The models by their paths, and sentences on what was inferred or could not be used."""
    models, notes = {}, []
    for path, config in _configs_by_path(facts.model_configs, paths).items():
        try:
            printed = _described(config, path)
        except InputError:  # its family needs the checkpoint's headers
            continue
        if path == paths.actor and not _may_be_the_actor(printed, facts):
            notes.append("The model's config in the log has lost a line, and is not used.")
        elif (local := _at_hand(path)) and all(
            getattr(local, name) == getattr(printed, name) for name in _SHAPE
        ):
            models[path] = local  # headers are exact where a config is not
        else:
            models[path] = printed
            notes.append(f"The sizes of {path} come from its config in the log.")
    if facts.has_damaged_model and paths.actor not in models:
        notes.append("The model's config in the log is damaged or cut short, and is not used.")
    if paths.actor not in models and (known := _known_by_name_and_size(paths.actor, facts)):
        models[paths.actor] = known
        notes.append(f"{paths.actor} is taken as {known.model_id}, by its name and its size.")
    actor = models.get(paths.actor)
    is_missing = paths.critic and paths.critic not in models and not _at_hand(paths.critic)
    if actor and is_missing and _critic_is_like(actor, facts):
        models[paths.critic] = actor.model_copy(update={"model_id": paths.critic})
        notes.append(
            "The critic has the actor's family and size, so it is taken to have its shape."
        )
    return models, notes


def _configs_by_path(configs: list[dict[str, Any]], paths: ModelPaths) -> dict[str, dict[str, Any]]:
    """verl prints the actor's and the reference's under one heading. Forks print others too."""
    named, unnamed = {}, dict[str, list[dict[str, Any]]]()
    for config in configs:
        task = str(config.get("architectures"))
        if (path := config.get("_name_or_path")) and path in paths:
            named[path] = config
        elif "ForTokenClassification" in task:
            unnamed.setdefault(paths.critic, []).append(config)
        elif "ForSequenceClassification" in task or "RewardModel" in task:
            unnamed.setdefault(paths.reward, []).append(config)
        else:
            unnamed.setdefault(paths.actor, []).append(config)
    # A reference with a path of its own may be the only one that got as far as printing.
    if paths.reference not in ("", paths.actor) and len(unnamed.get(paths.actor, ())) < 2:
        unnamed.pop(paths.actor, None)
    agreed = {
        path: alike[0]
        for path, alike in unnamed.items()
        if path and all(_sizes(each) == _sizes(alike[0]) for each in alike)
    }
    return agreed | named


def _sizes(config: Mapping[str, Any]) -> list[object]:
    return [config.get(key) for key in (*_SHAPE, "model_type", "text_config")]


def _described(config: Mapping[str, Any], path: str) -> ModelMetadata:
    place = f"the log's config of {path}"
    return validate(ModelMetadata, describe(config, None, place) | {"model_id": path}, place)


def _at_hand(path: str) -> ModelMetadata | None:
    """The model, if it is on this machine's disk or comes with rlvram."""
    is_known = known_model(path)
    with suppress(InputError):
        if is_known or os.path.isfile(f"{os.path.expanduser(path)}/config.json"):  # noqa: PTH111, PTH113
            return find_metadata(path)
    return None


def _counts(facts: LoggedFacts, *tasks: str) -> list[tuple[str, str]]:
    """The families and sizes that verl printed for these tasks. peft's sizes hold the adapters."""
    sizes = facts.model_sizes
    return [
        (family, size) for family, task, size in sizes if task in tasks and family != "PeftModel"
    ]


def _rounds_to(size: str, model: ModelMetadata, without: int = 0) -> bool:
    scale, count = _SCALES[size[-1]], model.parameter_count - without
    slack = _ROUNDING * scale + (_ENCODER_ERROR * count if model.encoder_elements else 0)
    return abs(float(size[:-1]) * scale - count) <= slack


def _may_be_the_actor(model: ModelMetadata, facts: LoggedFacts) -> bool:
    """Ray drops a line that another process has just printed, and only the count shows that."""
    counts = _counts(facts, "CausalLM", "ConditionalGeneration")
    return not counts or any(_rounds_to(size, model) for _, size in counts)


def _known_by_name_and_size(path: str, facts: LoggedFacts) -> ModelMetadata | None:
    """From 0.8, verl prints only a model's size. Models of one size differ, so names count."""
    if not _counts(facts, "CausalLM") or _at_hand(path):
        return None
    parts = {part.rpartition("--")[2].lower() for part in path.split("/")}
    named = (m for m in known_models().values() if m.model_id.rpartition("/")[2].lower() in parts)
    return next((model for model in named if _may_be_the_actor(model, facts)), None)


def _critic_is_like(actor: ModelMetadata, facts: LoggedFacts) -> bool:
    head = 0 if actor.tie_word_embeddings else actor.embedding_elements  # a critic has none
    return any(
        family.lower() == str(actor.model_type).replace("_", "")
        and _rounds_to(size, actor, head - actor.hidden_size)
        for family, size in _counts(facts, "TokenClassification")
    )
