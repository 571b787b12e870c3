"""The settings that the memory model leaves out. Some are refused, and others widen its bounds."""

import re
from typing import Any

from ..frameworks.verl.keys import ACTOR, MODEL, ROLLOUT, ROLLOUT_NAME, STRATEGY, VLLM, strategy_of
from ..frameworks.verl.settings.reading import LaunchSettings
from ..frameworks.verl.settings.values import Values
from ..frameworks.verl.stack import Stack
from ..protocols.errors import InputError, Problem, refuse
from ..shell.unknown import UNKNOWN, shown, unknown_source

Modelled = tuple[dict[str, Any], Stack]  # the columns are as yet unchecked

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
    f"{MODEL}.mtp.enable": "false",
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
    f"{ACTOR}.fsdp_config.mixed_precision.param_dtype": ".*16",
    f"{ROLLOUT}.dtype": "b?float16|auto",
    f"{ROLLOUT}.quantization": "",
    f"{ROLLOUT}.multi_turn.enable": "false",
    f"{ROLLOUT}.multi_stage_wake_up": "false",
    f"{ROLLOUT}.enable_sleep_mode": "true",
    f"{ROLLOUT}.data_parallel_size": "1",
    f"{ROLLOUT}.expert_parallel_size": "1",
    f"{ROLLOUT}.pipeline_model_parallel_size": "1",
    "distillation.enabled": "false",
    "trainer.v1.trainer_mode": "sync",
    "trainer.device": "cuda",
}
# The columns and the stack read the first of these; the others take no GPU memory.
_KNOWN_VLLM_ARGUMENTS = re.compile(
    "tensor_parallel_size|gpu_memory_utilization|max_model_len|max_num_seqs|enforce_eager"
    "|max_num_batched_tokens|enable_chunked_prefill"
    "|seed|swap_space|disable_mm_preprocessor_cache|mm_processor_cache_gb|.*(_log_|_parser|tool).*"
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


def modelled(settings: LaunchSettings) -> Modelled:
    """The settings to predict from. Raises InputError if they are unknown or not modelled.

    A feature that is not modelled is reported alone, since the other problems then do not matter.
    """
    columns, stack, values = settings
    refuse_unmodelled(values)
    refuse(values.problems)
    differences, notes = [], []
    for key, covered in _WIDENING.items():
        text = values.peek(key)
        if text != "" and not re.fullmatch(covered, text or "?", re.IGNORECASE):
            name = re.sub(r"^actor_rollout_ref\.\w+\.(fsdp_config\.)?", "", key)
            differences.append(f"{name}={(text or '?').lower()}")
    for key in values.given:
        argument = key.removeprefix(f"{VLLM}.")
        if UNKNOWN in key:
            notes.append(f"An argument was not read: {shown(key)} {unknown_source(key)}.")
            differences.append("arguments that only running the script would tell")
        elif argument != key and key in values and not _KNOWN_VLLM_ARGUMENTS.fullmatch(argument):
            differences.append(f"vLLM's argument {argument}")
    update = {
        "differences": tuple(dict.fromkeys([*differences, *stack.differences])),
        "notes": tuple(dict.fromkeys([*notes, *stack.notes])),
    }
    return columns, stack.model_copy(update=update)
