"""From verl's Hydra overrides to a configuration's columns and the stack around them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ..protocols.errors import Problem, nearest, refuse
from ..protocols.reading.field_types import parse_flag, parse_integer, parse_number
from ..protocols.verl.defaults import (
    ACTOR,
    MEASURED,
    MODEL,
    MODELLED_ONLY,
    REF,
    ROLLOUT,
    VERL_DEFAULTS,
    VLLM_ARGUMENTS,
    WIDENING,
)
from ..protocols.verl.keys import COLUMN_KEYS
from ..protocols.verl.shell_words import UNKNOWN
from .memory.stack import Stack

_IRRELEVANT_COLUMNS = (
    "lora_alpha",
    "train_max_samples",
    "val_max_samples",
    "save_freq",
    "test_freq",
    "val_before_train",
    "resume_mode",
    "max_actor_ckpt_to_keep",
)
_COLUMN_KEY = {c: keys[0] for c, keys in COLUMN_KEYS.items() if c not in _IRRELEVANT_COLUMNS}
_MANY_STEPS = 100  # without total_training_steps, verl trains for whole epochs

T = TypeVar("T")


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """Values by key, as text; the last one wins. UNKNOWN is the key of an unreadable argument."""
    values, problems = {}, []
    words = iter(arguments)
    for argument in words:
        key, equals, value = argument.strip().lstrip("+").partition("=")
        if key in ("--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd"):
            key, value = key.replace("-cn", "--config-name"), value if equals else next(words, "")
        elif UNKNOWN in key:
            key = UNKNOWN
        elif key.startswith("~"):
            key, value = key[1:], "null"
        elif not equals and not key.startswith("-"):
            problems.append(Problem(repr(argument), "is no Hydra override.", "write KEY=VALUE."))
        values[key] = re.sub(r"""^(['"])(.*)\1$""", r"\2", value)
    refuse(problems)
    return values


def is_whole_launch(arguments: Iterable[str]) -> bool:
    return _COLUMN_KEY["model_id"] in parse_overrides(arguments)


def read_changes(arguments: Iterable[str]) -> tuple[dict[str, Any], Stack]:
    """The columns and the stack of the measured launch with a few overrides added."""
    overrides = parse_overrides(arguments)
    settings = _Settings(MEASURED, overrides)
    stack = _stack(settings)
    row = {c: settings.text(key) or None for c, key in _COLUMN_KEY.items() if key in overrides}
    refuse([*settings.problems, *_full_tuning(row)])
    return row, stack


def read_launch(arguments: Iterable[str], given: Mapping[str, Any]) -> tuple[dict[str, Any], Stack]:
    """The columns of a user's own launch, where `given` has none, and its stack."""
    settings = _Settings(VERL_DEFAULTS, parse_overrides(arguments))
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
    def __init__(self, defaults: Mapping[str, str], overrides: Mapping[str, str]) -> None:
        self.values = {**defaults, **overrides}
        self.problems = list(_misspellings(overrides))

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

    def typed(self, key: str, parse: Callable[[str], T], fallback: T) -> T:
        try:
            return parse(text) if (text := self.text(key)) else fallback
        except ValueError as error:
            self.problems.append(Problem(key, f"is {self.values[key]!r}.", f"it {error}."))
            return fallback

    def flag(self, key: str, fallback: bool = False) -> bool:
        return self.typed(key, parse_flag, fallback)

    def count(self, key: str, fallback: int = 1) -> int:
        return self.typed(key, _parse_count, fallback)


def _parse_count(text: str) -> int:
    if not 0 < (count := parse_integer(text)) <= 10**9:
        raise ValueError("should be between 1 and 1,000,000,000")
    return count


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
    for key, (covered, feature) in MODELLED_ONLY.items():
        value = settings.text(key)
        if value and not re.fullmatch(covered, value.lower()):
            cause = f"is {value}, which means {feature}; that is not modelled."
            fix = "change it, or run `rlvram measure -- COMMAND`."
            settings.problems.append(Problem(key, cause, fix))
    differences = [
        f"{key.rpartition('.')[2]}={value}"
        for key in WIDENING
        if (value := settings.text(key).lower()) and value != MEASURED[key].lower()
    ]
    differences += [
        f"vLLM's argument {key.removeprefix(VLLM_ARGUMENTS)}"
        for key in settings.values
        if key.startswith(VLLM_ARGUMENTS) and not key.endswith(".seed")
    ]
    if UNKNOWN in settings.values:
        differences.append("arguments that only running the script would tell")

    dynamic = settings.flag(f"{ACTOR}.use_dynamic_bsz")
    token_cap = settings.count(f"{ACTOR}.ppo_max_token_len_per_gpu")
    logprob_caps = [
        settings.count(f"{worker}.log_prob_max_token_len_per_gpu", token_cap)
        for worker in (ROLLOUT, REF)
        if settings.flag(f"{worker}.log_prob_use_dynamic_bsz", dynamic)
    ]
    return Stack(
        actor_element_bytes=2 if "16" in settings.text(f"{ACTOR}.fsdp_config.model_dtype") else 4,
        gradient_checkpointing=settings.flag(f"{MODEL}.enable_gradient_checkpointing"),
        remove_padding=settings.flag(f"{MODEL}.use_remove_padding"),
        entropy_in_loss=settings.typed(f"{ACTOR}.entropy_coeff", parse_number, 0.0) != 0,
        actor_token_cap=token_cap if dynamic else None,
        logprob_token_cap=max(logprob_caps, default=None),
        max_num_batched_tokens=settings.count(f"{ROLLOUT}.max_num_batched_tokens"),
        bucket_mib=settings.count(f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"),
        summons_whole_model=not settings.flag(f"{ROLLOUT}.layered_summon"),
        differences=tuple(differences),
    )
