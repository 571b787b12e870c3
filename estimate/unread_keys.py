"""The keys of a launch that no release of verl has: a fork's own, misspelt or in the wrong section.

A prediction reads none of them. Those that may decide memory therefore keep it from saying `fits`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache

from ..frameworks.verl.keys import SETTINGS, VERL_DEFAULTS
from ..frameworks.verl.release_keys import all_keys
from ..frameworks.verl.settings.values import Values
from ..protocols.configuration import MEMORY_SETTINGS
from ..protocols.errors import nearest
from ..shell.unknown import UNKNOWN

# These sections hold nothing that is on a GPU, or are judged by unmodelled.py.
_NOT_JUDGED = re.compile(
    r"-(?!-.*(mem|batch|len))|hydra\b|ray_|(transfer_queue|distillation)\.|.*\b(\w*profiler\w*|npu_profile|_target_)\b"
    r"|.*\.(engine_kwargs|override_config|override_optimizer_config|mixed_precision|wrap_policy|checkpoint"
    r"|multi_turn|agent|val_kwargs|reward_kwargs|trace|prometheus|policy_loss|\w*megatron\w*)\."
)
_ALGORITHM_OR_REWARD = re.compile(r"algorithm\.|(?!.*\.(rollout|model)\.)(\w+\.)?\w*reward\w*\.")
_ON_THE_GPUS = ("actor_rollout_ref.", "critic.")
_DECIDES_MEMORY = re.compile(
    r"memory|mem_fraction|offload|parallel_size|(^|_)[tsp]p(_size)?$|micro_batch|bsz|dtype|lora_r"
    r"|quantiz|precision|checkpointing|padding|fsdp|shard|eager|cuda_?graph|kv_cache|cache_engine"
    r"|max_(num_(seqs|batched)|model_len|token_len|(prompt|response|seq)_len)|n_gpus|nnodes"
    r"|(rollout|global|train|mini)_batch_size|(^|\.)rollout[._]n$|lora\.rank"
    r"|model[._](path|name|id)|max_(new_)?(tokens|len(gth)?)$|^(--)?config$"
)
_HARMLESS = re.compile(
    r"loss|clip|(^|[._])(kl|lr|eps|log|tau|seed|adv|is|top|min_p|stop|save|eval|val|test)([._]|$)"
    r"|coef|ratio|weight|alpha|beta|gamma|lambda|epsilon|thresh|temperature|penalty|reward|mask"
    r"|norm|entropy|advantage|warmup|schedul|decay|epoch|shuffle|debug|verbose|dump|metric|wandb"
    r"|timeout|template|_dir$|_url$|(^|[._])name$|logging|logger|trust_remote|optim\."
)
_OFF = ("false", "0", "0.0", "[]", "{}")
_MOST_KEYS_NAMED = 5


def foreign_keys(values: Values) -> list[str]:
    """The keys that have a value, and that neither a release of verl nor rlvram knows."""
    known = _known_keys()
    unknown = (key for key in values.given if key not in known and UNKNOWN not in key)
    return [key for key in unknown if not _NOT_JUDGED.match(key) and key in values]


def key_objections(values: Values, keys: Collection[str], typed: Collection[str]) -> Iterator[str]:
    """Why the foreign `keys` leave the answer open. The user wrote those in `typed` as overrides.

    The others come from a config, which also lists every feature of a fork that is not in use.
    """
    unread = []
    for key in keys:
        is_on = (values.peek(key) or "?").lower() not in _OFF
        if key in typed and (meant := _meant_key(key)):
            yield f"{key} is not one of verl's keys, so it was not read. Did you mean {meant}?"
        elif _ALGORITHM_OR_REWARD.match(key) or not (is_on or key in typed):
            continue
        elif decides_memory(key) or (
            is_on and key in typed and key.startswith(_ON_THE_GPUS) and not _HARMLESS.search(key)
        ):
            unread.append(key)
    if unread:
        yield (
            f"verl has no key {listed(unread)}, so the prediction leaves out what may decide "
            "memory. Use verl's own keys, or measure the run."
        )


def decides_memory(key: str) -> bool:
    """Whether the name of a key, or of an engine's argument, suggests that it decides memory."""
    return bool(_DECIDES_MEMORY.search(re.sub(r"(?<=\w)-", "_", key)))


def column_objections(columns: Iterable[str]) -> Iterator[str]:
    """Which of a table's own columns look like settings, although they are only carried along."""
    leaves = {key.rpartition(".")[2] for key in _memory_keys()}
    for column in columns:
        meant = nearest(column, MEMORY_SETTINGS, cutoff=0.9)
        if meant or column.rpartition(".")[2] in leaves - {"n", "name", "path", "mode"}:
            fix = f"Did you mean {meant}?" if meant else "Use rlvram's column, or an override."
            yield f"The column {column[:100]} is not a setting, so it was not read. {fix}"


def listed(keys: Collection[str]) -> str:
    named = [key[:100] for key in list(keys)[:_MOST_KEYS_NAMED]]
    others = len(keys) - len(named)
    return ", ".join(named) + (f" and {others} more" if others else "")


def _meant_key(key: str) -> str | None:
    """The key of verl's that this one misspells, or has in another section."""
    names, path = key.split("."), ""
    for name in names:
        siblings = _names_by_section()[path]
        if not (found := name if name in siblings else nearest(name, siblings, cutoff=0.85)):
            break
        # A fork's key often extends one of verl's, as clip_ratio_neg does.
        if name.startswith(f"{found}_"):
            break
        path += f"{found}."
    else:
        meant = path.removesuffix(".")
        is_sure = meant in _memory_keys() or nearest(names[-1], [found or ""], cutoff=0.92)
        if meant != key and meant in _known_keys() and is_sure:
            return meant
    ending = "." + ".".join(names[-2:] if len(names[-1]) < len("strategy_") else names[-1:])
    alike = [each for each in _memory_keys() if f".{each}".endswith(ending)]
    return None if _ALGORITHM_OR_REWARD.match(key) else nearest(key, alike)


@cache
def _memory_keys() -> frozenset[str]:
    bear_on_memory = (each for each in SETTINGS.values() if each.default is not None)
    sizes = (each for each in SETTINGS.values() if each.key_for_all_gpus or each.vllm)
    return frozenset([*VERL_DEFAULTS, *(each.key for each in (*bear_on_memory, *sizes))])


@cache
def _known_keys() -> frozenset[str]:
    """verl's keys, with those that it reads although its config does not list them."""
    read = (key for each in SETTINGS.values() for key in (each.key, *each.overriding_keys))
    return all_keys().union(read, _READ_UNLISTED)


_READ_UNLISTED = (
    *("model_engine", "actor_rollout_ref.rollout.enable_sleep_mode"),
    *("actor_rollout_ref.rollout.limit_images", "actor_rollout_ref.ref.model.path"),
    *("critic.ppo_infer_max_token_len_per_gpu", "critic.fsdp.use_dynamic_bsz"),
    *("critic.fsdp.micro_batch_size_per_gpu", "critic.fsdp.infer_micro_batch_size_per_gpu"),
)


@cache
def _names_by_section() -> defaultdict[str, set[str]]:
    """The names in each section, which ends in a dot or is empty."""
    sections = defaultdict[str, set[str]](set)
    for key in _known_keys():
        path = ""
        for name in key.split("."):
            sections[path].add(name)
            path += f"{name}."
    return sections
