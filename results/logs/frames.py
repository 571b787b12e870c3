"""What a traceback's frames tell: the stage of the run, and the work that it was doing."""

import re

from ...protocols.vocabulary import Stage
from .log_rule import Work

# Patterns for the end of a frame, written as `path in function`. The functions of a stage may call
# those of a stage further down, so the first one listed wins.
_STAGE_FUNCTIONS = {
    Stage.INITIALIZING: r"init_model|init_workers|init_device|load_model|from_pretrained"
    r"|launch_server|_build_rollout|_build_model_optimizer|_initialize_kv_caches"
    r"|determine_available_memory|capture_model|profile_run|create_rl_dataset"
    r"|init_memory_pool|init_(?:cuda|device)_graphs|_build_module|_build_fsdp_module"
    r"|fsdp\d_load_full_state_dict|_init_vllm|/trl/trainer/\w+\.py in __init__"
    r"|/accelerate/accelerator\.py in prepare|/deepspeed/__init__\.py in initialize"
    r"|create_training_models|(?:initialize|setup)_model_and_optimizer|TrainRayActor\.init",
    Stage.CHECKPOINT: r"save_checkpoint|load_(?:from_)?checkpoint|save_(?:model|pretrained|ckpt)"
    r"|_(?:save|load)_optimizer_and_scheduler|/torch/serialization\.py in save",
    Stage.WEIGHT_SYNC: r"update_weights|sync_model_weights|wake_up|rollout_mode|collect_lora_params"
    r"|layered_summon_lora_params|get_per_tensor_param|update_params|resume_memory_occupation"
    r"|sync_weights|_move_model_to_vllm|broadcast_to_vllm|onload_(?:weights|kv)"
    # Older verl syncs the weights inside generate_sequences.
    r"|/sharding_manager/\w+_(?:vllm|sglang)\.py in __enter__",
    Stage.VALIDATION: r"\b_validate|evaluation_loop|prediction_step"
    r"|/transformers/trainer\.py in evaluate",
    Stage.REFERENCE_LOGPROB: r"compute_ref_log_prob",
    Stage.ACTOR_LOGPROB: r"compute_log_prob|compute_old_log_prob",
    Stage.ROLLOUT: r"generate_sequences|execute_model|generate|_generate_and_score_completions"
    r"|forward_batch_generation",
    Stage.ACTOR_UPDATE: r"update_actor|update_policy|train_mini_batch|train_batch|backward"
    r"|optimizer_step|training_step|compute_loss|train_one_step|train_actor|ppo_train",
}
# The innermost frame that matches tells the work.
_WORK_FRAMES = {
    Work.OFFLOADING: r" in (?:offload(?:_\w+)?|release_memory_occupation)$|/cpu_adam\.py "
    r"|/cpu_offloading/|/device_allocator/cumem\.py in sleep$",
    Work.OPTIMIZER: r"/(?:torch|bitsandbytes|torchao)/optim/|/optimizers?/"
    r"| in (?:_?optimizer_step|load_(?:fsdp|megatron)_optimizer)$",
    Work.RELOADING: r" in load_(?:fsdp\d?|megatron)_model_to_gpu$",
    Work.CRITIC_UPDATE: r"(?:update_critic|critic_train_(?:mini_)?batch)$",
    Work.CRITIC_VALUES: r"(?:compute_values|critic_infer_batch)$",
    Work.REWARD_MODEL: r"(?:compute_rm_score|_calculate_rewards)$",
    Work.PROFILING: r"/vllm/.* in profile_run$",
    Work.GRAPH_CAPTURE: r"cuda_graph_runner\.py in capture| in capture_model$",
    Work.LOADING_ENGINE: r"/(?:vllm|sglang)/.* in load_model$",
    Work.BUILDING_ACTOR: r" in _build_(?:(?:critic_)?model_optimizer|(?:fsdp_)?module)$",
    Work.BROADCASTING_STATE: r" in fsdp\d_load_full_state_dict$",
    Work.LOGITS: r" in (?:_get_per_token_logps\w*|selective_log_softmax|\w+_from_logits\w*"
    r"|calculate_log_probs_and_entropy|ForCausalLMLoss|\w*cross_entropy)$",
    Work.GENERATING_WITHOUT_ENGINE: r"/transformers/generation/",
    Work.READING_DATA: r"/torch/utils/data/|/torchdata/|/datasets/arrow_|/verl/utils/dataset/",
    Work.RECEIVING_OBJECTS: r" in (?:(?:all_)?gather_object|\w+_object_list|broadcast_pyobj)$",
}


def outer_stage(*stages: Stage | None) -> Stage | None:
    """Of the stages in one call stack, the one that the run was in."""
    return next((stage for stage in _STAGE_FUNCTIONS if stage in stages), None)


def inner_work(outer: Work | None, inner: Work | None) -> Work | None:
    """The work that two nested frames show together: usually that of the inner one."""
    # The critic runs the actor's code, so only an outer frame tells whose state it was.
    if outer is Work.CRITIC_UPDATE and inner in (Work.OPTIMIZER, Work.RELOADING):
        return Work.CRITIC_STATE
    return inner or outer


def work_of(frame: str) -> Work | None:
    return next((work for work, frames in _WORK_FRAMES.items() if re.search(frames, frame)), None)


def stage_of(frame: str) -> Stage | None:
    found = (s for s, names in _STAGE_FUNCTIONS.items() if re.search(f"(?:{names})$", frame))
    return next(found, None)
