"""The columns of a launch, each read from its keys when it is first needed."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ....protocols.errors import Problem
from ....protocols.reading.field_types import parse_flag
from ..keys import (
    STACK_KEYS,
    winning_key,
)
from ..releases import verl_release
from ..which_release import Found, Keys, choose_release
from .values import Values, parse_count

_ROUGH_RELEASE = "a release that is known only roughly"


class Columns:
    """Reads each column into `row` when it is first needed. `stated` columns win over the keys."""

    def __init__(
        self, values: Values, stated: Mapping[str, Any], found: Found, is_config: bool = False
    ) -> None:
        self.values, self.row = values, dict(stated)
        given = {key: text for key, text in values.given.items() if key not in values.added}
        version = str(stated.get("verl_version") or "").strip().removeprefix("v")
        self.choice = choose_release(version, found, Keys(given, is_config))
        self.release = verl_release(self.choice.version, self.choice.changes)
        if self.choice.is_rough:
            values.differences.append(_ROUGH_RELEASE)

    def text(self, column: str) -> str:
        if column not in self.row:
            self.row[column] = self.values.text(winning_key(column, self.values)) or None
        return "" if self.row[column] is None else str(self.row[column])

    def count(self, column: str, fallback: int = 1) -> int:
        with suppress(ValueError):  # Configuration reports a bad value later
            return parse_count(self.text(column))
        return fallback

    def flag(self, column: str) -> bool:
        with suppress(ValueError):
            return parse_flag(self.text(column))
        return False

    @property
    def longest_sequence_tokens(self) -> int:
        return self.count("max_prompt_length") + self.count("max_response_length")

    @property
    def is_lora(self) -> bool:
        if "adaptation" in self.row and "lora_rank" not in self.row:
            return str(self.row["adaptation"]).strip().lower() == "lora"
        return self.count("lora_rank", 0) > 0

    def micro_batch(self, name: str) -> int:
        """The sequences on each GPU, for a column or a per-GPU key. 0 if it is not set."""
        key = winning_key(name, self.values)
        if self.values.peek(key) == "":  # the older key may have a default
            key = key.removesuffix("_per_gpu")
        size = self.values.count(key)
        if key.endswith("_per_gpu") or not size:
            return size
        if "gpu_count" not in self.row:
            fix = f"give --gpus, or use {key}_per_gpu."
            self.values.problems.append(Problem(key, "counts the sequences of all GPUs.", fix))
            return size
        replicas = max(1, self.count("gpu_count") // self.count("sequence_parallel_size"))
        # 0.1 counts prompts, each with all its responses, in the passes of the actor's model.
        counts_prompts = self.release.has_only_global_batches and key.startswith("actor_")
        return max(1, size // replicas) * (self.count("rollout_n") if counts_prompts else 1)

    def uses_token_cap(self, worker: str) -> bool:
        """Whether `worker`, ROLLOUT or REF, computes log-probabilities in dynamic batches."""
        return self.values.flag(f"{worker}.log_prob_use_dynamic_bsz", self.flag("use_dynamic_bsz"))

    @property
    def has_reference(self) -> bool:
        has_kl_term = self.flag("use_kl_loss") or self.values.flag(STACK_KEYS["kl_in_reward"])
        return has_kl_term or self.release.always_has_reference
