"""Settings that the memory model leaves out: some are refused, and others are doubted."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..frameworks.verl.keys import (
    ACTOR,
    MODEL,
    REF,
    ROLLOUT,
    ROLLOUT_NAME,
    SETTINGS,
    STRATEGY,
    strategy_of,
    winning_key,
)
from ..frameworks.verl.settings.reading import LaunchSettings
from ..frameworks.verl.settings.values import Values
from ..frameworks.verl.stack import Stack
from ..protocols.errors import InputError, Problem, refuse
from ..shell.unknown import UNKNOWN, shown, unknown_source
from .unread_keys import decides_memory, foreign_keys, key_objections, listed

Modelled = tuple[dict[str, Any], Stack]  # the columns are as yet unchecked

LONGER_CONTEXT = "max_model_len in a context that overrides change"
CRITIC_BATCH_OF_ALL_GPUS = "critic.ppo_micro_batch_size"
_NOT_FSDP = "Megatron or another engine than FSDP"
_OWN_GPUS = "a rollout on GPUs of its own"
# Key -> (a pattern for the values that are modelled, what any other value means).
_REFUSED = {
    "model_engine": ("dp", _NOT_FSDP),
    "--config-name": ("(?!.*(megatron|veomni|torchtitan)).*", _NOT_FSDP),
    STRATEGY: ("fsdp2?", _NOT_FSDP),
    ROLLOUT_NAME: ("vllm|sglang", "an engine other than vLLM or SGLang"),
    "actor_rollout_ref.hybrid_engine": ("true", _OWN_GPUS),
    f"{ROLLOUT}.nnodes": ("0", _OWN_GPUS),
    "trainer.v1.trainer_mode": ("(?!separate).*", _OWN_GPUS),
}
# Key -> a pattern for the values that are modelled. Any other value widens the bounds.
_WIDENING = {
    f"{MODEL}.tiled_mlp.enabled": "false",
    f"{MODEL}.target_parameters": "",
    f"{ACTOR}.calculate_entropy": "false",
    f"{ACTOR}.calculate_sum_pi_squared": "false",
    f"{ACTOR}.entropy_checkpointing": "false",
    f"{ACTOR}.freeze_vision_tower": "false",
    f"{ACTOR}.use_prefix_grouper": "false",
    f"{ACTOR}.pad_to_length": "false",
    f"{ACTOR}.optim.optimizer": "adamw?",
    f"{ACTOR}.fsdp_config.use_orig_params": "false",
    f"{ACTOR}.fsdp_config.forward_prefetch": "false",
    f"{ROLLOUT}.quantization": "",
    f"{ROLLOUT}.multi_turn.enable": "false",
    f"{ROLLOUT}.data_parallel_size": "1",
    f"{ROLLOUT}.expert_parallel_size": "1",
    f"{ROLLOUT}.pipeline_model_parallel_size": "1",
    f"{ACTOR}.fsdp_config.qat.enable": "false",
    "trainer.v1.trainer_mode": "sync",
}
# Likewise, but another value can add more memory than any bound allows for, so it rules out `fits`.
_UNBOUNDED = {
    f"{MODEL}.mtp.enable": "false",
    f"{ACTOR}.fsdp_config.dtype": ".*16",
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": ".*16",
    f"{ACTOR}.fsdp_config.wrap_policy.disable": "false",
    f"{ACTOR}.fsdp_config.wrap_policy.min_num_params": "0",
    f"{ROLLOUT}.dtype": "b?float16|auto",
    f"{ROLLOUT}.enable_sleep_mode": "true",
    "distillation.enabled": "false",
    "trainer.device": "cuda",
}
# Each of these names a model, which is taken to be the actor's.
_OTHER_MODELS = (f"{REF}.model.path", f"{MODEL}.hf_config_path")
# The columns and the stack read the first of an engine's arguments; the others take no GPU memory.
_KNOWN_ENGINE_ARGUMENTS = re.compile(
    "tensor_parallel_size|gpu_memory_utilization|max_model_len|max_num_seqs|enforce_eager"
    "|max_num_batched_tokens|enable_chunked_prefill"
    "|tp_size|mem_fraction_static|max_running_requests|disable_cuda_graph"
    "|seed|swap_space|disable_mm_preprocessor_cache|mm_processor_cache_gb|attention_backend"
    "|.*(_log_|_parser|tool).*|log_.*"
)
_BEYOND_THE_BUDGET = re.compile(
    "kv_cache_memory.*|num_gpu_blocks_override|max_total_tokens|speculative.*|dtype"
    "|enable_sleep_mode|enable_memory_saver"
)
# Changes to a model's config, with their values, that leave its sizes and its attention alone.
_SAME_MODEL = re.compile(
    r".*(drop|token_id|rope|max_position_embeddings|use_cache|_coef|freeze_moe_router).*"
    r"|.*attn_implementation=(flash.*|kernels.*|sdpa)|.*=\{\}"
)


class NotModelledError(InputError):
    """A launch may be valid, but it uses a feature that the memory model does not cover."""


def refuse_unmodelled(values: Values) -> None:
    problems: list[Problem] = []
    for key, (covered, feature) in _REFUSED.items():
        value = values.text(key)
        if key == STRATEGY and key not in values and not problems:
            value = strategy_of(values)
        if value and not re.fullmatch(covered, value.lower()):
            cause = f"is {value}, which means {feature}; that is not modelled."
            problems.append(Problem(key, cause, "change it, or run `rlvram measure -- COMMAND`."))
    if problems:
        raise NotModelledError(*problems)


def modelled(settings: LaunchSettings, typed: Collection[str] = ()) -> Modelled:
    """The settings to predict from. Raises InputError if they are unknown or not modelled.

    `typed` has the keys that the user wrote as overrides. A feature that is not modelled is
    reported alone, since the other problems then do not matter.
    """
    columns, stack, values = settings
    refuse_unmodelled(values)
    refuse(values.problems)
    differences = [_short(setting) for setting in _uncovered(values, _WIDENING)]
    unbounded = [*_uncovered(values, _UNBOUNDED), *_other_models(values)]
    objections = []
    for key in values.given:
        argument = key.removeprefix(f"{ROLLOUT}.engine_kwargs.{stack.engine}.")
        setting = f"{key}={(values.peek(key) or '?').lower()}" if key in values else ""
        if UNKNOWN in key:
            objections.append(f"An argument was not read: {shown(key)} {unknown_source(key)}.")
            differences.append("arguments that only running the script would tell")
        elif setting and argument != key and _BEYOND_THE_BUDGET.fullmatch(argument):
            unbounded.append(setting)
        elif setting and _is_misplaced_argument(key):
            objections.append(
                f"{key[:100]} was not read. Write an engine's argument with underscores, under "
                f"{ROLLOUT}.engine_kwargs.{stack.engine}."
            )
        elif setting and argument != key and not _KNOWN_ENGINE_ARGUMENTS.fullmatch(argument):
            differences.append(
                f"{'vLLM' if stack.engine == 'vllm' else 'SGLang'}'s argument {argument}"
            )
        elif setting.startswith(f"{MODEL}.override_config.") and not _SAME_MODEL.fullmatch(setting):
            unbounded.append(setting)
        elif re.match(rf"{MODEL}\.override_config\..*(rope|max_position)", setting):
            differences.append(LONGER_CONTEXT)
    differences += map(_short, unbounded)
    if unbounded:
        objections.append(f"The memory that {listed(unbounded)} takes is not modelled.")
    foreign = foreign_keys(values)
    own = [key for key in foreign if f"{key}.".startswith(tuple(f"{each}." for each in typed))]
    objections += key_objections(values, foreign, own)
    notes = []
    if harmless := [key for key in own if not any(key in each for each in objections)]:
        notes.append(f"verl has no key {listed(harmless)}; that is taken to need no GPU memory.")
    winners = {name: winning_key(name, values) for name in SETTINGS}
    winners = {name: key for name, key in winners.items() if key != SETTINGS[name].key}
    if CRITIC_BATCH_OF_ALL_GPUS in values:
        winners["critic_micro_batch"] = CRITIC_BATCH_OF_ALL_GPUS
    update = {
        "differences": tuple(dict.fromkeys([*differences, *stack.differences])),
        "objections": tuple(dict.fromkeys([*objections, *stack.objections])),
        "notes": tuple(dict.fromkeys([*notes, *stack.notes])),
        "may_be_fork": bool(foreign),
        "winning_keys": tuple(winners.items()),
    }
    return columns, stack.model_copy(update=update)


def _is_misplaced_argument(key: str) -> bool:
    """An engine's argument for memory that is in no engine's section, or is spelt as an option."""
    if not key.startswith(section := f"{ROLLOUT}.engine_kwargs."):
        return False
    argument = key.removeprefix(section)
    return ("-" in argument or "." not in argument) and decides_memory(argument)


def _uncovered(values: Values, covered: Mapping[str, str]) -> Iterator[str]:
    """Each setting, as KEY=VALUE, whose value does not match its pattern."""
    for key, pattern in covered.items():
        text = values.peek(key)
        if text != "" and not re.fullmatch(pattern, text or "?", re.IGNORECASE):
            yield f"{key}={(text or '?').lower()}"


def _other_models(values: Values) -> Iterator[str]:
    actors = SETTINGS["model_id"].key
    for key in _OTHER_MODELS:
        is_same = values.given.get(key) == values.given.get(actors)
        if key in values and not (is_same or values.peek(key) == values.peek(actors)):
            yield f"{key}={values.peek(key) or '?'}"


def _short(setting: str) -> str:
    return re.sub(r"^actor_rollout_ref\.\w+\.(fsdp_config\.)?", "", setting)
