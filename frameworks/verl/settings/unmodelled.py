"""Settings that the memory model leaves out: some are refused, and the others widen its bound."""

import re

from ....protocols.errors import Problem, refuse
from ....shell.unknown import UNKNOWN, shown, unknown_source
from ..keys import ACTOR, MODEL, ROLLOUT, VLLM
from .values import Values

MEASURE = "change it, or run `rlvram measure -- COMMAND`."
_NOT_FSDP = "Megatron or another engine than FSDP"
_OWN_GPUS = "a rollout on GPUs of its own"
# Key -> (the values that are modelled, what any other value brings).
REFUSED = {
    "model_engine": ("dp", _NOT_FSDP),
    "--config-name": ("(?!.*(megatron|veomni|torchtitan)).*", _NOT_FSDP),
    f"{ACTOR}.strategy": ("fsdp2?", _NOT_FSDP),
    f"{ROLLOUT}.name": ("vllm|sglang", "an engine other than vLLM or SGLang"),
    "actor_rollout_ref.hybrid_engine": ("true", _OWN_GPUS),
    f"{ROLLOUT}.nnodes": ("0", _OWN_GPUS),
    "trainer.v1.trainer_mode": ("(?!separate).*", _OWN_GPUS),
}
# Key -> the values that are modelled.
WIDENING = {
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


def check_unmodelled(values: Values) -> None:
    """A refusal comes at once, since the launch's other problems then no longer matter."""
    refused = []
    for key, (covered, feature) in REFUSED.items():
        value = values.text(key)
        if value and not re.fullmatch(covered, value.lower()):
            cause = f"is {value}, which means {feature}; that is not modelled."
            refused.append(Problem(key, cause, MEASURE))
    refuse(refused)
    for key, covered in WIDENING.items():
        text = values.peek(key)
        if text != "" and not re.fullmatch(covered, text or "?", re.IGNORECASE):
            name = re.sub(r"^actor_rollout_ref\.\w+\.(fsdp_config\.)?", "", key)
            values.differences.append(f"{name}={(text or '?').lower()}")
    for key in values.given:
        argument = key.removeprefix(f"{VLLM}.")
        if UNKNOWN in key:
            values.notes.append(f"An argument was not read: {shown(key)} {unknown_source(key)}.")
            values.differences.append("arguments that only running the script would tell")
        elif argument != key and values.has(key) and not _KNOWN_VLLM_ARGUMENTS.fullmatch(argument):
            values.differences.append(f"vLLM's argument {argument}")
