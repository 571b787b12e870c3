"""Tell which settings a damaged or unfinished printout of verl's config has lost."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..printed_dict import LOST, Gap, PrintedDict, leaves
from .keys import ADVANTAGE, MINI_BATCH, REF, ROLLOUT, SETTINGS, USE_V1
from .stage_keys import CRITIC_SECTIONS

_MODEL_KEY = SETTINGS["model_id"].key
_LAST_SECTION = "trainer"  # of those that bear on memory, in the order of printing
_FEWEST_KEYS_OF_A_RELEASE = 90  # verl 0.1 has 97; a config with fewer was shortened on purpose
# Every release prints these, so a config without one has lost a whole line.
_IN_EVERY_RELEASE = (
    *(ADVANTAGE, MINI_BATCH),
    *(
        SETTINGS[name].key
        for name in (
            *("model_id", "strategy", "entropy_coeff", "gradient_checkpointing"),
            *("parameter_offload", "optimizer_offload", "engine", "vllm_gpu_memory_utilization"),
            *("rollout_tp_size", "enforce_eager", "free_cache_engine", "max_num_seqs"),
            *("max_prompt_length", "max_response_length", "train_batch_size", "gpu_count", "nodes"),
        )
    ),
)
# A gap may hide any of these. Most are in only some releases.
_DECIDING_KEYS = (
    *(ADVANTAGE, MINI_BATCH, USE_V1),
    *(key for each in SETTINGS.values() for key in (each.key, each.key_for_all_gpus) if key),
    *(f"{worker}.log_prob_use_dynamic_bsz" for worker in (REF, ROLLOUT)),
    *(f"{worker}.log_prob_max_token_len_per_gpu" for worker in (REF, ROLLOUT)),
    *(f"{ROLLOUT}.multi_turn.enable", f"{ROLLOUT}.temperature"),
    *("critic.enable", "reward_model.enable", "reward.reward_model.enable"),
)
_CRITICS_KEYS = (
    *("critic.model.path", "critic.model.enable_gradient_checkpointing", "critic.model.lora_rank"),
    *("critic.ppo_micro_batch_size_per_gpu", "critic.forward_micro_batch_size_per_gpu"),
    *("critic.ppo_micro_batch_size", "critic.ppo_max_token_len_per_gpu", "critic.use_dynamic_bsz"),
    *(f"{section}.param_offload" for section in CRITIC_SECTIONS),
    *(f"{section}.optimizer_offload" for section in CRITIC_SECTIONS),
)
_ARGUMENT = re.compile(r"""(?<![\w.~])([\w.]{1,100})=([\w./+-]{1,500})(?=['"]?(?:[\s,\]]|$))""")


class RecoveredConfig(NamedTuple):
    """What could be read of a printed config."""

    tree: Mapping[str, Any]  # it may hold printed_dict.LOST
    values: dict[str, Any]  # those that were read, by dotted key
    lost_keys: list[str]  # those known to be lost, and those that decide memory and may be
    gaps: list[Gap]

    @property
    def is_unfinished(self) -> bool:
        return any(gap.before is None for gap in self.gaps)

    @property
    def is_cut_short(self) -> bool:
        """Whether whole sections that bear on memory are missing from its end."""
        return any(gap.before is None and gap.after < (_LAST_SECTION,) for gap in self.gaps)


def recover(printed: PrintedDict) -> RecoveredConfig:
    found = {".".join(path): value for path, value in leaves(printed.value)}
    if printed.open_list:
        found[".".join(printed.open_list)] = LOST
    gaps = list(printed.gaps)
    if gaps and _LAST_SECTION not in printed.value:  # the brace that closed it was another's
        gaps.append(Gap(gaps[-1].after, None))
    lost = [key for key, value in found.items() if value is LOST]
    may_have_critic = found.get("critic.enable") or found.get(ADVANTAGE, LOST) in ("gae", LOST)
    deciding = (*_DECIDING_KEYS, *(_CRITICS_KEYS if may_have_critic else ()))
    absent = [key for key in deciding if key not in found]
    lost += [key for key in absent if any(gap.holds(tuple(key.split("."))) for gap in gaps)]
    if len(found) >= _FEWEST_KEYS_OF_A_RELEASE:
        lost += [key for key in _IN_EVERY_RELEASE if key not in found]
    values = {key: value for key, value in found.items() if value is not LOST}
    return RecoveredConfig(printed.value, values, list(dict.fromkeys(lost)), gaps)


def are_alike(first: RecoveredConfig, second: RecoveredConfig) -> bool:
    """Whether two runs may have had the same settings, as far as those decide memory."""
    keys = first.values.keys() & second.values.keys() & {*_DECIDING_KEYS, *_CRITICS_KEYS}
    return all(first.values[key] == second.values[key] for key in keys)


def contradicts(command: str, config: RecoveredConfig) -> bool:
    """Whether a command sets the model, a number or a flag otherwise, and so is another run's."""
    for key, text in dict(_ARGUMENT.findall(command)).items():
        value = config.values.get(key) if key in _DECIDING_KEYS + _CRITICS_KEYS else None
        if key == _MODEL_KEY and value not in (None, text):
            return True
        if isinstance(value, int | float):
            with suppress(ValueError):
                if float({"true": 1, "false": 0}.get(text.lower(), text)) != value:
                    return True
    return False
