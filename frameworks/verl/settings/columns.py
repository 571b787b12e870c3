"""A configuration's columns, from verl's keys of any release."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ....protocols.configuration import FIRST_WITH_V1, MEMORY_SETTINGS
from ....protocols.errors import Problem
from ....protocols.reading.field_types import parse_flag, parse_integer, release_of
from ..batch_rules import MICRO_BATCHES
from ..keys import ACTOR, COLUMN_ALIASES, COLUMN_KEYS, MODEL, REF, ROLLOUT, STACK_KEYS, USE_V1, VLLM
from ..stack import FIRST_WITH_ENGINES
from .values import Values, parse_count

KEY = {column: keys[0] for column, keys in COLUMN_KEYS.items() if column in MEMORY_SETTINGS}
_MANY_STEPS = 100  # without total_training_steps, verl trains for whole epochs
_ADAPTER_RANK = 64
_SEQUENCES_BEFORE_0_9 = 1024
# Where these are given, they win over the column's own key.
_STRONGER_KEYS = {
    **{c: key for c in KEY for key in COLUMN_ALIASES[c] if key.startswith(VLLM)},
    "enforce_eager": f"{VLLM}.enforce_eager",
    "max_response_length": f"{ROLLOUT}.response_length",
}
# verl 0.8 and later refuse these, or cannot train with them.
_KEYS_BEFORE_0_8 = (
    "critic.model.fsdp_config.",
    "reward_model.model.fsdp_config.",
    "reward_model.micro_batch_size",
    "trainer.use_legacy_worker_impl",
    f"{ACTOR}.fsdp_config.grad_offload",
)


class Columns:
    """Reads each column once, and only when something asks for it. `stated` wins over verl's."""

    def __init__(self, values: Values, stated: Mapping[str, Any]) -> None:
        self.values, self.row = values, dict(stated)

    def text(self, column: str) -> str:
        if column not in self.row:
            self.row[column] = self.values.text(self.key(column)) or None
        return "" if self.row[column] is None else str(self.row[column])

    def key(self, column: str) -> str:
        stronger = _STRONGER_KEYS.get(column, "")
        if column == "sequence_parallel_size" and self.values.peek(KEY[column]) == "1":
            stronger = COLUMN_ALIASES[column][0]
        return stronger if self.values.has(stronger) else KEY[column]

    def count(self, column: str, fallback: int = 1) -> int:
        with suppress(ValueError):  # the column's own check reports it
            return parse_count(self.text(column))
        return fallback

    def flag(self, column: str) -> bool:
        with suppress(ValueError):
            return parse_flag(self.text(column))
        return False

    @property
    def is_lora(self) -> bool:
        if "adaptation" in self.row and "lora_rank" not in self.row:
            return str(self.row["adaptation"]).strip().lower() == "lora"
        return self.count("lora_rank", 0) > 0

    @property
    def is_before_0_8(self) -> bool:
        """As stated, or else as the keys show."""
        if version := release_of(str(self.row.get("verl_version"))):
            return version < FIRST_WITH_ENGINES
        return self.older_key is not None

    @property
    def older_key(self) -> str | None:
        values = self.values
        older = [key for key in values.given if key.startswith(_KEYS_BEFORE_0_8)]
        if values.peek(KEY["use_dynamic_bsz"]) in ("False", "false"):
            older += [KEY[column].removesuffix("_per_gpu") for column in MICRO_BATCHES[:2]]
        return next(filter(values.has, older), None)

    def micro_batch(self, key: str) -> int:
        """For each GPU, or 0. The older key, without `_per_gpu`, counts those of all the GPUs."""
        key = self.values.last_given(key, key.removesuffix("_per_gpu"))
        size = self.values.count(key)
        if key.endswith("_per_gpu") or not size:
            return size
        if "gpu_count" not in self.row:
            fix = f"give --gpus, or use {key}_per_gpu."
            self.values.problems.append(Problem(key, "counts the sequences of all GPUs.", fix))
            return size
        groups = max(1, self.count("gpu_count") // self.count("sequence_parallel_size"))
        return max(1, size // groups)

    def uses_token_cap(self, worker: str) -> bool:
        """Whether the log-probabilities of `worker`, ROLLOUT or REF, come in dynamic batches."""
        return self.values.flag(f"{worker}.log_prob_use_dynamic_bsz", self.flag("use_dynamic_bsz"))

    @property
    def has_reference(self) -> bool:
        return self.flag("use_kl_loss") or self.values.flag(STACK_KEYS["kl_in_reward"])


def changed_columns(values: Values, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Only the columns whose keys are given."""
    columns, nodes = Columns(values, stated), STACK_KEYS["nodes"]
    if values.has(KEY["gpu_count"]) and "gpu_count" not in stated:
        columns.row["gpu_count"] = values.count(KEY["gpu_count"], 1) * values.count(nodes, 1)
    changed = [column for column in KEY if columns.key(column) in values.given]
    for column in MICRO_BATCHES:
        if column not in stated and (size := columns.micro_batch(KEY[column])):
            columns.row[column] = size
            changed.append(column)
    row: dict[str, Any] = {c: columns.text(c) or None for c in changed if c not in stated}
    if values.has("algorithm.adv_estimator") or values.has("critic.enable"):
        row["algorithm"] = _algorithm(values)
    if values.has(USE_V1):
        row["verl_trainer"] = "v1" if values.flag(USE_V1) else "legacy"
    return row


def launch_columns(values: Values, stated: Mapping[str, Any]) -> Columns:
    """All the columns of a user's own launch. A key that has no effect in it is not read."""
    columns = Columns(values, stated)
    row = columns.row
    if "gpu_count" not in row:
        row["gpu_count"] = values.count(KEY["gpu_count"], 1) * values.count(STACK_KEYS["nodes"], 1)
    if "algorithm" not in row:
        row["algorithm"] = _algorithm(values)
    steps = values.peek(KEY["total_training_steps"]) or ""
    row.setdefault("total_training_steps", steps if steps.strip("0").isdecimal() else _MANY_STEPS)
    row.setdefault("train_max_samples", -1)
    _release(columns)
    _rank(columns)
    _micro_batches(columns)
    unused = {
        "lora_rank": "adaptation" in row,
        "layered_summon": not columns.is_lora,
        "max_tokens_per_gpu": not columns.flag("use_dynamic_bsz"),
    }
    for column in KEY:
        if not unused.get(column):
            columns.text(column)
    if columns.is_before_0_8 and not row["max_model_len"]:
        lengths = map(columns.count, ("max_prompt_length", "max_response_length"))
        row["max_model_len"] = sum(lengths)
    return columns


def _algorithm(values: Values) -> str:
    """To memory, PPO is any algorithm with a critic, and GRPO any without."""
    if values.has("critic.enable"):
        return "ppo" if values.flag("critic.enable") else "grpo"
    return "ppo" if values.text("algorithm.adv_estimator").lower() == "gae" else "grpo"


def _release(columns: Columns) -> None:
    values, row = columns.values, columns.row
    version = release_of(str(row.get("verl_version")))
    if not version and (key := columns.older_key):
        values.notes.append(f"{key} belongs to verl before 0.8, so such a release is assumed.")
        values.differences.append("verl before 0.8")
    is_older = version < FIRST_WITH_V1 if version else columns.is_before_0_8
    if "verl_trainer" not in row and (is_older or values.has(USE_V1)):
        row["verl_trainer"] = "v1" if not is_older and values.flag(USE_V1) else "legacy"
    if is_older and columns.key("max_num_seqs") not in values.given:
        row.setdefault("max_num_seqs", _SEQUENCES_BEFORE_0_9)


def _rank(columns: Columns) -> None:
    values, key = columns.values, KEY["lora_rank"]
    if columns.row.keys() & {"lora_rank", "adaptation"}:
        if "lora_rank" not in columns.row and columns.is_lora and values.peek(key) != "0":
            columns.text("lora_rank")
        return
    columns.row["lora_rank"] = values.typed(key, parse_integer, 0)
    if columns.row["lora_rank"]:
        return
    if values.has(f"{MODEL}.lora_adapter_path") and values.text(f"{MODEL}.lora_adapter_path"):
        columns.row["lora_rank"] = _ADAPTER_RANK
        values.notes.append(f"The adapter's rank is taken as {_ADAPTER_RANK}; set {key} to say.")
    elif values.peek(f"{MODEL}.lora.rank") not in ("", "0"):
        values.notes.append(
            f"FSDP ignores {MODEL}.lora.rank, so all weights are trained; for LoRA, set {key}."
        )


def _micro_batches(columns: Columns) -> None:
    values, row = columns.values, columns.row
    actor, logprob, reference = MICRO_BATCHES
    unused = {
        actor: columns.flag("use_dynamic_bsz"),
        logprob: columns.uses_token_cap(ROLLOUT),
        reference: not columns.has_reference or columns.uses_token_cap(REF),
    }
    for column, previous in ((actor, ""), (logprob, actor), (reference, logprob)):
        if column in row:
            continue
        key = KEY[column]
        size = 1 if unused[column] else columns.micro_batch(key)
        if not size and previous:
            size = columns.count(previous)
            values.notes.append(f"{key} is not set, and is taken as {size}.")
        elif not size and not values.problems:  # an unknown value may be the real cause
            values.problems.append(Problem(key, "is not set.", f"add {key}=4, or another size."))
        row[column] = size or 1
