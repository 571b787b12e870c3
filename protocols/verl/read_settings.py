"""From verl's arguments to what a prediction needs: a configuration's columns, and the stack."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..configuration import MEMORY_SETTINGS, WIDENS, settings_with
from ..errors import Problem, nearest, refuse
from ..reading.field_types import parse_flag, parse_integer, parse_number
from .keys import (
    ACTOR,
    COLUMN_KEYS,
    FIXED_OVERRIDES,
    MODEL,
    REF,
    ROLLOUT,
    STACK_KEYS,
    VERL_DEFAULTS,
    VLLM,
)
from .overrides import Overrides
from .shell_words import UNKNOWN
from .stack import Stack

_COLUMN_KEY = {column: keys[0] for column, keys in COLUMN_KEYS.items() if column in MEMORY_SETTINGS}
_MEASURED = VERL_DEFAULTS | {key: str(value).lower() for key, value in FIXED_OVERRIDES.items()}
_MANY_STEPS = 100  # without total_training_steps, verl trains for whole epochs
# Key -> (the values that the model covers, what any other value brings).
_MODELLED_ONLY = {
    "algorithm.adv_estimator": (r"(?!gae$).*", "a critic"),
    "critic.enable": ("false", "a critic"),
    "reward_model.enable": ("false", "a reward model"),
    "reward.reward_model.enable": ("false", "a reward model"),
    "trainer.nnodes": ("1", "several nodes"),
    "model_engine": ("dp", "an engine other than FSDP"),
    "--config-name": (r"ppo_trainer(\.yaml)?", "another config's defaults"),
    "actor_rollout_ref.hybrid_engine": ("true", "a rollout on GPUs of its own"),
    f"{MODEL}.lora.merge": ("false", "merged adapters"),
    STACK_KEYS["strategy"]: ("fsdp2?", "an engine other than FSDP"),
    f"{ACTOR}.fsdp_config.fsdp_size": ("-1", "partial sharding"),
    f"{ACTOR}.fsdp_config.reshard_after_forward": ("true", "an actor that stays unsharded"),
    f"{ROLLOUT}.name": ("vllm", "an engine other than vLLM"),
    f"{ROLLOUT}.dtype": ("b?float16", "weights that are not 16 bits wide"),
    f"{ROLLOUT}.quantization": ("", "a quantised rollout"),
    f"{ROLLOUT}.pipeline_model_parallel_size": ("1", "pipeline parallelism"),
}


def is_whole_launch(arguments: Iterable[str]) -> bool:
    return _COLUMN_KEY["model_id"] in Overrides(arguments).keys


def read_changes(arguments: Iterable[str]) -> tuple[dict[str, Any], Stack]:
    """The columns and the stack of the measured launch with a few overrides added."""
    settings = _Settings(_MEASURED, arguments)
    stack = _stack(settings)
    row = {c: settings.text(key) or None for c, key in _COLUMN_KEY.items() if key in settings.given}
    refuse([*settings.problems, *_full_tuning(row)])
    return row, stack


def read_launch(arguments: Iterable[str], given: Mapping[str, Any]) -> tuple[dict[str, Any], Stack]:
    """The columns of a user's own launch, where `given` has none, and its stack."""
    settings = _Settings(VERL_DEFAULTS, arguments)
    stack = _stack(settings)
    row: dict[str, Any] = {"total_training_steps": _MANY_STEPS, "train_max_samples": -1}
    for column, key in _COLUMN_KEY.items():
        if column not in given and (value := settings.text(key)):
            row[column] = value
    row |= given
    if stack.actor_token_cap:
        row["actor_micro_batch"] = 1  # verl ignores it
    if stack.logprob_token_cap:
        row["rollout_logprob_micro_batch"] = row["ref_logprob_micro_batch"] = 1
    for column in ("actor_micro_batch", "rollout_logprob_micro_batch"):
        key = _COLUMN_KEY[column]
        if column not in row and not settings.is_unreadable(key):
            settings.problems.append(Problem(key, "is not set.", f"add {key}=4, or another size."))
    row.setdefault("ref_logprob_micro_batch", row.get("rollout_logprob_micro_batch"))
    refuse([*settings.problems, *_full_tuning(row)])
    return row, stack


def _full_tuning(row: Mapping[str, Any]) -> Iterator[Problem]:
    if row.get("lora_rank") == "0":
        key = _COLUMN_KEY["lora_rank"]
        cause = "is 0, which is full fine-tuning; only LoRA is modelled."
        yield Problem(key, cause, f"add {key}=64, or measure the run.")


class _Settings:
    """The value of each key, given or default. It collects the problems of those that are read."""

    def __init__(self, defaults: Mapping[str, str], arguments: Iterable[str]) -> None:
        self.given: dict[str, str] = {}
        malformed = []
        for argument, key, value, removes in Overrides(arguments).entries:
            self.given[UNKNOWN if UNKNOWN in key else key] = "null" if removes else value or ""
            if value is None and not (removes or UNKNOWN in key or key.startswith("-")):
                malformed.append(argument)
        refuse(
            Problem(repr(each), "is no Hydra override.", "write KEY=VALUE.") for each in malformed
        )
        self.values = {**defaults, **self.given}
        self.problems = list(_misspellings(self.given))

    def is_unreadable(self, key: str) -> bool:
        value = self.values.get(key, "null")
        return not value or UNKNOWN in value or "${" in value

    def text(self, key: str) -> str:
        """Empty for null, and for a value that cannot be read, which is reported."""
        if self.is_unreadable(key):
            cause = "is empty, or depends on a command, a branch or another key."
            self.problems.append(Problem(key, cause, f"add {key}=VALUE to this command."))
            return ""
        value = self.values.get(key, "null")
        return "" if value.lower() in ("null", "none") else value

    def typed(self, key: str, kind: Any, fallback: Any = None) -> Any:
        """Null and unreadable values give `fallback`, or else the least of their kind."""
        parse, least = _KINDS[kind]
        try:
            if text := self.text(key):
                return parse(text)
        except ValueError as error:
            self.problems.append(Problem(key, f"is {self.values[key]!r}.", f"it {error}."))
        return fallback or least


def _parse_count(text: str) -> int:
    if not 0 < (count := parse_integer(text)) <= 10**9:
        raise ValueError("should be between 1 and 1,000,000,000")
    return count


_KINDS: dict[type, tuple[Callable[[str], Any], Any]] = {
    bool: (parse_flag, False),
    int: (_parse_count, 1),
    float: (parse_number, 0),
    str: (str.lower, ""),
}


def _misspellings(overrides: Iterable[str]) -> Iterator[Problem]:
    """A misspelt key would silently leave its default in force."""
    leaves: dict[str, list[str]] = {}
    for key in (*_COLUMN_KEY.values(), *VERL_DEFAULTS):
        section, _, leaf = key.rpartition(".")
        leaves.setdefault(section, []).append(leaf)
    for key in overrides:
        section, _, leaf = key.rpartition(".")
        known = leaves.get(section, [])
        if leaf not in known and (similar := nearest(leaf, known, cutoff=0.92)):
            yield Problem(key, "is not one of verl's keys.", f"did you mean {section}.{similar}?")


def _stack(settings: _Settings) -> Stack:
    for key, (covered, feature) in _MODELLED_ONLY.items():
        value = settings.text(key)
        if value and not re.fullmatch(covered, value.lower()):
            cause = f"is {value}, which means {feature}; that is not modelled."
            fix = "change it, or run `rlvram measure -- COMMAND`."
            settings.problems.append(Problem(key, cause, fix))
    differences = [
        f"{key.rpartition('.')[2]}={value}"
        for key in (STACK_KEYS[name] for name in settings_with(WIDENS, of=Stack))
        if (value := settings.text(key).lower()) and value != _MEASURED[key]
    ]
    differences += [
        f"vLLM's argument {key.removeprefix(VLLM + '.')}"
        for key in settings.values
        if key.startswith(f"{VLLM}.") and not key.endswith(".seed")
    ]
    if UNKNOWN in settings.values:
        differences.append("arguments that only running the script would tell")

    values = {
        name: settings.typed(key, Stack.model_fields[name].annotation)
        for name, key in STACK_KEYS.items()
    }
    dynamic, actor_cap = values["use_dynamic_bsz"], values["max_tokens_per_gpu"]
    logprob_caps = [
        settings.typed(f"{worker}.log_prob_max_token_len_per_gpu", int, actor_cap)
        for worker in (ROLLOUT, REF)
        if settings.typed(f"{worker}.log_prob_use_dynamic_bsz", bool, dynamic)
    ]
    largest_cap = max(logprob_caps, default=None)
    return Stack(**values, logprob_token_cap=largest_cap, differences=tuple(differences))
