"""Writing Hydra overrides, and judging those that a protocol adds."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from ..errors import InputError, Problem
from .keys import (
    COLUMN_KEYS,
    REF,
    ROLLOUT,
    ROLLOUT_SEED_KEY,
    ROLLOUT_SEED_KEY_BEFORE_0_9,
    SEED_KEYS,
    VLLM,
)

RAY_INIT = "ray_kwargs.ray_init"
RAY_VARIABLES = f"{RAY_INIT}.runtime_env.env_vars"

_OVERRIDE = re.compile(r"(?P<sign>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)(=(?P<value>.*))?", re.ASCII)
_NEEDS_NO_QUOTES = re.compile(r"(?!(?i:null|true|false|inf|nan)\Z)[A-Za-z/][\w./-]*", re.ASCII)
_COLUMN_ALIASES = {
    "algorithm": ("algorithm.adv_estimator",),
    "lora_rank": ("actor_rollout_ref.model.lora.rank",),
    "actor_micro_batch": ("actor_rollout_ref.actor.ppo_micro_batch_size",),
    "rollout_logprob_micro_batch": (f"{ROLLOUT}.log_prob_micro_batch_size",),
    "ref_logprob_micro_batch": (f"{REF}.log_prob_micro_batch_size",),
    "vllm_gpu_memory_utilization": (f"{VLLM}.gpu_memory_utilization",),
    "rollout_tp_size": (f"{VLLM}.tensor_parallel_size",),
    "max_model_len": (f"{VLLM}.max_model_len",),
    "max_num_seqs": (f"{VLLM}.max_num_seqs",),
    "workload_id": ("data.train_files", "data.val_files"),
}
# Key -> (what overriding it would do, the fix).
_RESERVED = {
    **{
        key: (f"would contradict the column {column}", f"set {column} in the configurations")
        for column, keys in (*COLUMN_KEYS.items(), *_COLUMN_ALIASES.items())
        for key in keys
    },
    **dict.fromkeys(
        (*SEED_KEYS, ROLLOUT_SEED_KEY, ROLLOUT_SEED_KEY_BEFORE_0_9),
        ("would replace the run's seed", "use evaluation_seeds"),
    ),
    **dict.fromkeys(
        (
            "trainer.val_only",
            "trainer.critic_warmup",
            "skip",
            "actor_rollout_ref.rollout.skip",
            "actor_rollout_ref.rollout.skip_rollout",
        ),
        ("would let a step skip the work that is being measured", "remove it"),
    ),
    **dict.fromkeys(
        (
            "hydra",
            "trainer.nnodes",
            "trainer.default_local_dir",
            f"{RAY_INIT}.address",
            f"{RAY_INIT}._temp_dir",
            f"{RAY_VARIABLES}.CUDA_VISIBLE_DEVICES",
        ),
        ("would let a run reach beyond its own GPUs and folders", "remove it"),
    ),
    **dict.fromkeys(
        (
            f"{RAY_VARIABLES}.{name}"
            for name in (
                "PYTHONPATH",
                "RLVRAM_EVENTS",
                "VERL_FILE_LOGGER_PATH",
                "VERL_USE_EXTERNAL_MODULES",
            )
        ),
        ("would lose the evidence of stages and steps", "remove it"),
    ),
    "actor_rollout_ref.rollout.name": ("would replace vLLM, which the columns set", "remove it"),
}


@lru_cache(maxsize=1024, typed=True)  # a plan repeats most values thousands of times
def spell(value: object) -> str:
    """A value as Hydra reads it back. Text stays text, whatever it holds."""
    if isinstance(value, int | float):
        return repr(value)
    text = str(value)
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    if "${" in text:  # verl resolves its configuration repeatedly, so no escape lasts
        raise InputError(Problem(text, "holds ${, which verl would expand.", "use another name."))
    if "'" in text or text.endswith("\\"):
        text = re.sub(r"(\\*)('|\Z)", _escape, text)
    return f"'{text}'"


def _escape(match: re.Match[str]) -> str:
    """In Hydra's quotes, backslashes are special only before a quote."""
    return match[1] * 2 + ("\\'" if match[2] else "")


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


class Overrides:
    """The values that a protocol's overrides give, by Hydra key."""

    def __init__(self, overrides: Sequence[str]) -> None:
        self.texts = {
            override_key(text): text.partition("=")[2].strip(" '\"")
            for text in overrides
            if not text.startswith("~")
        }

    def flag(self, key: str, default: bool = False) -> bool:
        return {"true": True, "false": False}.get(self.texts.get(key, "").lower(), default)

    def number(self, key: str, default: float = math.nan) -> float:
        """NaN for null or an interpolation, so that no comparison with it holds."""
        try:
            return float(self.texts.get(key, default))
        except ValueError:
            return math.nan


def override_problems(overrides: Sequence[str], protocol_path: Path) -> Iterator[Problem]:
    seen = set()
    for index, override in enumerate(overrides):
        place = f"{protocol_path}, verl_overrides[{index}]"
        match = _OVERRIDE.fullmatch(override)
        if not match or (match["value"] is None and match["sign"] != "~"):
            fix = (
                "write one key=value in each entry, such as actor_rollout_ref.actor.optim.lr=1e-6."
            )
            yield Problem(place, f"{override!r} is not a Hydra override.", fix)
            continue
        key, value = match["key"], match["value"] or ""
        if key in seen:
            yield Problem(place, f"sets {key} a second time.", "keep one of them.")
        seen.add(key)
        if reserved := next((other for other in _RESERVED if _overlap(key, other)), None):
            effect, fix = _RESERVED[reserved]
            fix = "set its keys one by one" if len(key) < len(reserved) else fix
            yield Problem(place, f"{key} {effect}.", f"{fix}.")
        elif _overlap(key, "trainer.logger") and (
            match["sign"] == "~" or "file" not in re.findall(r"\w+", value)
        ):
            cause = "would drop the file logger, the only lasting evidence of steps."
            yield Problem(place, cause, "keep it in the list, as in [console,file,tensorboard].")


def _overlap(key: str, other: str) -> bool:
    """Whether the keys are one, or one is a section that holds the other."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")
