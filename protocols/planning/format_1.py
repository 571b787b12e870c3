"""Keep the hashes of stored configurations and predictions stable as rlvram gains keys.

The keys of format 1 are always hashed, with their defaults. A later key is hashed and stored only
where it was given. So a new key changes no seal, even if a user already has a column of that name.
"""

from typing import Any

from pydantic import BaseModel

# The columns of a configuration, and then the keys of a sealed prediction. Never add to these.
_KEYS = """
    configuration_id model_id workload_id gpu_count rollout_tp_size actor_micro_batch
    rollout_logprob_micro_batch ref_logprob_micro_batch vllm_gpu_memory_utilization
    parameter_offload optimizer_offload free_cache_engine max_prompt_length max_response_length
    max_model_len max_num_seqs rollout_n train_batch_size train_max_samples val_max_samples
    total_training_steps lora_rank lora_alpha allocator_trace_enabled allocator_trace_sync
    save_freq test_freq val_before_train resume_mode max_actor_ckpt_to_keep mean_prompt_tokens
    longest_prompt_tokens mean_response_tokens accelerator device_capacity_mib margin_limit_mib
    gpu_monitor_interval_ms algorithm adaptation case_id study model_family model_name
    workload_name legacy_dataset_id configuration_level condition peak_measurement
    predicted_state peak_mib upper_mib verdict retrospective
"""
KEYS = frozenset(_KEYS.split())


def stated(model: BaseModel, *, exclude_none: bool = False) -> dict[str, Any]:
    """The model's values, without the defaults of keys that came after format 1."""
    later_defaults = type(model).model_fields.keys() - KEYS - model.model_fields_set
    return model.model_dump(exclude=later_defaults, exclude_none=exclude_none)
