"""Read a configuration's columns from verl's keys, in any release."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ....protocols.errors import Problem
from ....protocols.reading.field_types import parse_flag, parse_integer, release_of
from ..keys import (
    ADVANTAGE,
    GPUS_PER_NODE,
    MICRO_BATCHES,
    MODEL,
    NODES,
    REF,
    ROLLOUT,
    SETTINGS,
    STACK_KEYS,
    USE_V1,
    winning_key,
)
from ..releases import KEYS_BEFORE_0_8, Release, verl_release
from .values import KEY, Values, parse_count

_MANY_STEPS = 100  # without total_training_steps, verl trains for whole epochs
_ASSUMED_ADAPTER_RANK = 64


class Columns:
    """Reads each column into `row` when it is first needed. `stated` columns win over the keys."""

    def __init__(self, values: Values, stated: Mapping[str, Any]) -> None:
        self.values, self.row = values, dict(stated)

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

    @property
    def release(self) -> Release:
        return verl_release(str(self.row.get("verl_version")), self.older_key is not None)

    @property
    def older_key(self) -> str | None:
        """One of the launch's keys that only releases before 0.8 accept, if it has any."""
        older = [key for key in self.values.given if key.startswith(KEYS_BEFORE_0_8)]
        if self.values.peek(KEY["use_dynamic_bsz"]) in ("False", "false"):
            older += [SETTINGS[column].key_for_all_gpus for column in MICRO_BATCHES[:2]]
        return next((key for key in older if key in self.values), None)

    def micro_batch(self, name: str) -> int:
        """The sequences on each GPU, for a column or a per-GPU key. 0 if it is not set."""
        key = winning_key(name, self.values)
        size = self.values.count(key)
        if key.endswith("_per_gpu") or not size:
            return size
        if "gpu_count" not in self.row:
            fix = f"give --gpus, or use {key}_per_gpu."
            self.values.problems.append(Problem(key, "counts the sequences of all GPUs.", fix))
            return size
        replicas = max(1, self.count("gpu_count") // self.count("sequence_parallel_size"))
        return max(1, size // replicas)

    def uses_token_cap(self, worker: str) -> bool:
        """Whether `worker`, ROLLOUT or REF, computes log-probabilities in dynamic batches."""
        return self.values.flag(f"{worker}.log_prob_use_dynamic_bsz", self.flag("use_dynamic_bsz"))

    @property
    def has_reference(self) -> bool:
        return self.flag("use_kl_loss") or self.values.flag(STACK_KEYS["kl_in_reward"])


def changed_columns(values: Values, stated: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that a few overrides change, apart from those that are `stated`."""
    columns = Columns(values, stated)
    if GPUS_PER_NODE in values and "gpu_count" not in stated:
        columns.row["gpu_count"] = values.count(GPUS_PER_NODE, 1) * values.count(NODES, 1)
    for column in MICRO_BATCHES:
        if column not in stated and (size := columns.micro_batch(column)):
            columns.row[column] = size
    changed = [column for column in KEY if winning_key(column, values) in values.given]
    row: dict[str, Any] = {c: columns.text(c) or None for c in changed if c not in stated}
    if ADVANTAGE in values or "critic.enable" in values:
        row["algorithm"] = _algorithm(values)
    if USE_V1 in values:
        row["verl_trainer"] = "v1" if values.flag(USE_V1) else "legacy"
    return row


def launch_columns(values: Values, stated: Mapping[str, Any]) -> Columns:
    """All the columns of a user's own launch. A key that has no effect in it is not read."""
    columns = Columns(values, stated)
    row, release = columns.row, columns.release
    values.defaults = {**values.defaults, **release.defaults}
    if "gpu_count" not in row:
        row["gpu_count"] = values.count(GPUS_PER_NODE, 1) * values.count(NODES, 1)
    if "algorithm" not in row:
        row["algorithm"] = _algorithm(values)
    steps = values.peek(KEY["total_training_steps"]) or ""
    row.setdefault("total_training_steps", steps if steps.strip("0").isdecimal() else _MANY_STEPS)
    row.setdefault("train_max_samples", -1)
    if not release_of(str(row.get("verl_version"))) and (key := columns.older_key):
        values.notes.append(f"{key} belongs to verl before 0.8, so such a release is assumed.")
        values.differences.append("verl before 0.8")
    if "verl_trainer" not in row and (USE_V1 in values or not release.has_v1_trainer):
        row["verl_trainer"] = "v1" if release.has_v1_trainer and values.flag(USE_V1) else "legacy"
    _read_lora_rank(columns)
    _read_micro_batches(columns)
    is_unused = {
        "lora_rank": "adaptation" in row,
        "layered_summon": not columns.is_lora,
        "max_tokens_per_gpu": not columns.flag("use_dynamic_bsz"),
    }
    for column in KEY:
        if not is_unused.get(column):
            columns.text(column)
    if release.max_model_len_follows_lengths and not row["max_model_len"]:
        row["max_model_len"] = columns.longest_sequence_tokens
    return columns


def _algorithm(values: Values) -> str:
    """For memory, every algorithm with a critic counts as PPO, and every other as GRPO."""
    if "critic.enable" in values:
        return "ppo" if values.flag("critic.enable") else "grpo"
    return "ppo" if values.text(ADVANTAGE).lower() == "gae" else "grpo"


def _read_lora_rank(columns: Columns) -> None:
    values, key = columns.values, winning_key("lora_rank", columns.values)
    if columns.row.keys() & {"lora_rank", "adaptation"}:
        if "lora_rank" not in columns.row and columns.is_lora and values.peek(key) != "0":
            columns.text("lora_rank")
        return
    columns.row["lora_rank"] = values.typed(key, parse_integer, 0)
    if columns.row["lora_rank"]:
        return
    if values.text(f"{MODEL}.lora_adapter_path"):
        columns.row["lora_rank"] = _ASSUMED_ADAPTER_RANK
        note = f"The adapter's rank is taken as {_ASSUMED_ADAPTER_RANK}; set {key} to say."
        values.notes.append(note)
    elif values.peek(f"{MODEL}.lora.rank") not in ("", "0"):
        values.notes.append(
            f"FSDP ignores {MODEL}.lora.rank, so all weights are trained; for LoRA, set {key}."
        )


def _read_micro_batches(columns: Columns) -> None:
    """A log-probability micro batch that is not set is taken to equal the one before it."""
    values, row = columns.values, columns.row
    actor, logprob, reference = MICRO_BATCHES
    is_unused = {
        actor: columns.flag("use_dynamic_bsz"),
        logprob: columns.uses_token_cap(ROLLOUT),
        reference: not columns.has_reference or columns.uses_token_cap(REF),
    }
    for column, previous in ((actor, ""), (logprob, actor), (reference, logprob)):
        if column in row:
            continue
        key = KEY[column]
        size = 1 if is_unused[column] else columns.micro_batch(column)
        if not size and previous:
            size = columns.count(previous)
            values.notes.append(f"{key} is not set, and is taken as {size}.")
        elif not size and not values.problems:  # an unknown value may be the real cause
            values.problems.append(Problem(key, "is not set.", f"add {key}=4, or another size."))
        row[column] = size or 1
