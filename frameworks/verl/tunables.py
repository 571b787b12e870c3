"""The one table of verl's settings that trade memory for speed.

`fit`, `suggest`, the remedies of `predict`, the search rule and the advice on a log all read it.
A run's supervisor loads it, so it imports no pydantic.
"""

from ...protocols.tunables import Memory, Tunable, off_and_on

RISES, FALLS = Memory.RISES, Memory.FALLS


def _utilizations(_present: float) -> list[float]:
    return [percent / 100 for percent in range(20, 95, 5)]


def _near_utilizations(present: float) -> list[float]:
    shares = (round(present + step, 3) for step in (-0.2, -0.1, 0.1, 0.2))
    return [share for share in shares if 0.1 <= share <= 0.9]


def scaled_sizes(present: int) -> list[float]:
    """From a quarter to eight times the size. The caller rounds them to sizes that verl accepts."""
    return [present * factor for factor in (0.25, 0.5, 1, 2, 4, 8)]


def _batch_sizes(present: int) -> list[int]:
    """Halve the size down to 1, and double it up to eightfold, or for a small size up to 32."""
    halves = [present >> times for times in reversed(range(present.bit_length()))]
    doubles = [present << times for times in range(1, 6)]
    return halves + [size for size in doubles if size <= max(8 * present, 32)]


# Saving memory with a setting costs more speed the further down it stands.
TUNABLES = (
    Tunable(
        "vllm_gpu_memory_utilization",
        RISES,
        values=_utilizations,
        least=0.1,
        most=0.95,
        near_values=_near_utilizations,
    ),
    Tunable("max_model_len", RISES, is_monotonic=False),
    Tunable("actor_micro_batch", RISES, values=_batch_sizes, near_values=scaled_sizes),
    Tunable("max_tokens_per_gpu", RISES, values=_batch_sizes, near_values=scaled_sizes),
    Tunable("rollout_logprob_micro_batch", RISES, values=_batch_sizes),
    Tunable("ref_logprob_micro_batch", RISES, values=_batch_sizes),
    Tunable("free_cache_engine", FALLS, values=off_and_on),
    Tunable("optimizer_offload", FALLS, values=off_and_on, near_values=off_and_on),
    Tunable("parameter_offload", FALLS, values=off_and_on, near_values=off_and_on),
    Tunable("layered_summon", FALLS, values=off_and_on, is_monotonic=False),
    Tunable("critic_micro_batch", RISES, values=_batch_sizes, is_monotonic=False),
    Tunable("rollout_tp_size", FALLS, values=lambda _: (1, 2, 4, 8), is_monotonic=False),
    Tunable("use_fused_kernels", FALLS, values=off_and_on, is_monotonic=False),
    Tunable("activation_offload", FALLS, values=off_and_on),
    Tunable("strategy", FALLS, values=lambda _: ("fsdp", "fsdp2"), is_monotonic=False),
    # These have no values to try: they are advised in words, or varied when the user asks.
    Tunable("max_num_seqs", RISES),
    Tunable("max_num_batched_tokens", RISES, is_monotonic=False),
    Tunable("enforce_eager", FALLS, is_monotonic=False),
    Tunable("remove_padding", FALLS, is_monotonic=False),
    Tunable("gradient_checkpointing", FALLS, is_monotonic=False),
    Tunable("sequence_parallel_size", FALLS, is_monotonic=False),
    Tunable("offload_policy", FALLS, is_monotonic=False),
    Tunable("max_response_length", RISES, changes_training=True),
    Tunable("max_prompt_length", RISES, changes_training=True),
    Tunable("rollout_n", RISES, changes_training=True),
    Tunable("train_batch_size", RISES, changes_training=True),
    Tunable("lora_rank", RISES, changes_training=True, is_monotonic=False),
)
# Only a row of a script has these columns.
STAGE_TUNABLES = (
    Tunable("rollout_logprob_max_tokens", RISES),
    Tunable("ref_logprob_max_tokens", RISES),
    Tunable("critic_max_tokens", RISES),
    Tunable("critic_forward_max_tokens", RISES),
    Tunable("critic_forward_micro_batch", RISES),
    Tunable("critic_optimizer_offload", FALLS),
    Tunable("critic_parameter_offload", FALLS),
)
TUNABLE = {each.name: each for each in TUNABLES}
