"""A launch's settings, and which of them name weights or other files that verl loads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

MODEL = "actor_rollout_ref.model.path"
REF_MODEL = "actor_rollout_ref.ref.model.path"

_ACTOR, _REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
_PATH_KEY = re.compile(r".*[._](path|config_file)")
_OUTPUT_KEY = re.compile(
    r"(^|[._])(save|out|output|log|logging|dump|cache|te?mp|resume|result|record|trace|profiler?"
    r"|export|db|wandb|dist_checkpointing)s?[._]"
)


class Settings:
    """The launch's settings: its composed config, or else its arguments alone."""

    def __init__(self, config: Any, arguments: Sequence[str]) -> None:
        self._config = config
        pairs = (word.lstrip("+").partition("=") for word in arguments)
        texts = {key: text.strip("'\"") for key, equals, text in pairs if equals}
        self.arguments = {key: _parsed(text) for key, text in texts.items()}
        self.composed = {} if config is None else dict(_leaves(config, ""))

    def get(self, key: str) -> Any:
        """None if it is unset, or if only the trainer can resolve it."""
        if self._config is None:
            return None if "${" in str(self.arguments.get(key)) else self.arguments.get(key)
        from omegaconf import OmegaConf

        return OmegaConf.select(self._config, key, throw_on_resolution_failure=False)

    def _roles(self) -> dict[str, bool]:
        """Say which roles are on. A role that is off still has verl's example paths."""
        has_critic = self.get("critic.enable")
        if has_critic is None:
            has_critic = self.get("algorithm.adv_estimator") == "gae"
        has_judge = self.get("reward_model.enable") or self.get("reward.reward_model.enable")
        has_ref = self.get(f"{_ACTOR}.use_kl_loss") or self.get("algorithm.use_kl_in_reward")
        roles = {_ACTOR: True, _REF: has_ref, "critic": has_critic}
        roles |= dict.fromkeys(("reward_model", "reward.reward_model"), has_judge)
        roles["distillation"] = self.get("distillation.enabled")
        return {role: bool(is_on) for role, is_on in roles.items()}

    def models(self, verl: Path | None) -> Iterator[tuple[str, bool]]:
        """The key of each model that is loaded, and whether its weights are read from there."""
        roles = self._roles()
        yield MODEL, self._reads_weights(_ACTOR)
        yield "actor_rollout_ref.model.lora_adapter_path", True
        is_fsdp = self.get(f"{_ACTOR}.strategy") in (None, "fsdp", "fsdp2")
        if roles[_REF] and verl and is_fsdp and not self._has_lora():
            # Only some releases load a separate reference model.
            workers = verl / "workers" / "fsdp_workers.py"
            if workers.is_file() and b'ref.get("model"' in workers.read_bytes():
                yield REF_MODEL, self._reads_weights(_REF)
        if roles["critic"]:
            yield "critic.model.path", self._reads_weights("critic")
        if roles["reward_model"]:
            keys = ("reward_model.model.path", "reward.reward_model.model_path")
            sections = ("reward_model", "reward.reward_model")
            yield next(filter(self.get, keys), keys[0]), all(map(self._reads_weights, sections))
        if roles["distillation"]:
            teachers = "distillation.teacher_models"
            for name in self.get(teachers) or ["teacher_model"]:
                yield f"{teachers}.{name}.model_path", self._reads_weights(f"{teachers}.{name}")

    def model_part_keys(self) -> Iterator[str]:
        """Yield the keys of configs and tokenizers that are kept apart from the weights."""
        for owner in ("actor_rollout_ref", *(["critic"] if self._roles()["critic"] else [])):
            yield from (f"{owner}.model.hf_config_path", f"{owner}.model.tokenizer_path")

    def checkpoint_keys(self) -> Iterator[str]:
        """Yield the keys of Megatron checkpoints that are loaded in place of a model's weights."""
        for role, is_on in self._roles().items():
            is_loaded = is_on and self.get(f"{role}.load_weight") is not False
            shares_the_actor = role == _REF and self._has_lora()
            if is_loaded and self._uses_checkpoint(role) and not shares_the_actor:
                yield f"{role}.megatron.dist_checkpointing_path"

    def other_path_keys(self) -> Iterator[str]:
        """Yield the keys of other paths that verl or the user's code may load."""
        off = tuple(f"{role}." for role, is_on in self._roles().items() if not is_on)
        for key in self.composed or self.arguments:
            if _PATH_KEY.fullmatch(key) and not (_OUTPUT_KEY.search(key) or key.startswith(off)):
                yield key

    def _uses_checkpoint(self, role: str) -> bool:
        is_megatron = self.get(f"{role}.strategy") in (None, "megatron")
        return is_megatron and bool(self.get(f"{role}.megatron.use_dist_checkpointing"))

    def _reads_weights(self, role: str) -> bool:
        """Whether a role loads weights from its model's folder, and not dummies or a checkpoint."""
        formats = (self.get(f"{role}.{engine}.load_format") for engine in ("rollout", "inference"))
        return not (
            self._uses_checkpoint(role)
            or self.get(f"{role}.load_weight") is False
            or any(str(each).startswith("dummy") for each in formats)
            # Other engines have checkpoints of their own.
            or self.get(f"{role}.strategy") not in (None, "fsdp", "fsdp2", "megatron")
        )

    def _has_lora(self) -> bool:
        """Whether LoRA is on. The actor without its adapter is then the reference policy."""
        keys = ("lora_rank", "lora.rank", "lora_adapter_path")
        return any(self.get(f"actor_rollout_ref.model.{key}") not in (None, 0) for key in keys)


def _parsed(text: str) -> Any:
    if text.startswith("["):
        return [name for name in re.split(r"""\s*[][,'"]\s*""", text) if name]
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _leaves(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield a config's values. One that cannot be resolved comes with the variables it names."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    for name in list(node.keys()) if OmegaConf.is_dict(node) else range(len(node)):
        if not prefix and name == "hydra":
            continue
        try:
            value = node[name]
        except OmegaConfBaseException:
            written: Any = OmegaConf.to_container(node)
            variables = re.findall(r"oc\.env:(\w+)", str(written[name]))
            value = [written[name], *map(os.environ.get, variables)]
        if OmegaConf.is_config(value):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            is_plain = value is None or isinstance(value, (int, float, list))
            yield f"{prefix}{name}", value if is_plain else str(value)
