"""The stages that can be probed, and the columns that set each one."""

from __future__ import annotations

from typing import NamedTuple

ACTOR_LOGPROB, REFERENCE_LOGPROB = "actor_logprob", "reference_logprob"
CRITIC_VALUES, CRITIC_UPDATE, ACTOR_UPDATE = "critic_values", "critic_update", "actor_update"
ROLLOUT, WEIGHT_SYNC = "rollout", "weight_sync"
UPDATES = (CRITIC_UPDATE, ACTOR_UPDATE)


class SplitColumns(NamedTuple):
    """The columns that say how a stage splits its batch into micro batches."""

    dynamic: str  # if it is on, the token budget counts; otherwise the micro batch does
    micro_batch: str
    token_budget: str


# The training stages, in the order of a step.
SPLIT_COLUMNS = {
    ACTOR_LOGPROB: SplitColumns(
        "rollout_logprob_dynamic_bsz", "rollout_logprob_micro_batch", "rollout_logprob_max_tokens"
    ),
    REFERENCE_LOGPROB: SplitColumns(
        "ref_logprob_dynamic_bsz", "ref_logprob_micro_batch", "ref_logprob_max_tokens"
    ),
    CRITIC_VALUES: SplitColumns(
        "critic_dynamic_bsz", "critic_forward_micro_batch", "critic_forward_max_tokens"
    ),
    CRITIC_UPDATE: SplitColumns("critic_dynamic_bsz", "critic_micro_batch", "critic_max_tokens"),
    ACTOR_UPDATE: SplitColumns("use_dynamic_bsz", "actor_micro_batch", "max_tokens_per_gpu"),
}
OFFLOAD_COLUMNS = (
    *("parameter_offload", "optimizer_offload"),
    *("critic_parameter_offload", "critic_optimizer_offload"),
)
UTILIZATION = "vllm_gpu_memory_utilization"
# Another value of one of these takes another start-up.
RESTART_COLUMNS = (
    *(UTILIZATION, "rollout_tp_size", "enforce_eager", "max_num_seqs", "use_fused_kernels"),
)
