"""The one table of verl's settings that trade memory for speed.

`fit`, `suggest`, the remedies of `predict`, the search rule and the advice on a log all read it.
A run's supervisor loads it, so it imports no pydantic.
"""

from ...protocols.tunables import Memory, Tunable, off_and_on
from ...protocols.vocabulary import Stage

RISES, FALLS = Memory.RISES, Memory.FALLS
_UPDATE = (Stage.ACTOR_UPDATE,)
_PASSES = (Stage.ACTOR_LOGPROB, Stage.REFERENCE_LOGPROB, Stage.ACTOR_UPDATE)
_GENERATION = (Stage.ROLLOUT, Stage.VALIDATION)
_ENGINE_AWAKE = (Stage.INITIALIZING, *_GENERATION, Stage.WEIGHT_SYNC)


def _utilizations(_present: float) -> list[float]:
    return [tenths / 10 for tenths in range(2, 10)]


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
        _ENGINE_AWAKE,
        values=_utilizations,
        least=0.1,
        most=0.95,
        is_searched=True,
    ),
    Tunable("max_model_len", RISES, _GENERATION, is_monotonic=False),
    Tunable("actor_micro_batch", RISES, _UPDATE, values=_batch_sizes, is_searched=True),
    Tunable("max_tokens_per_gpu", RISES, _PASSES, values=_batch_sizes, is_searched=True),
    Tunable("rollout_logprob_micro_batch", RISES, (Stage.ACTOR_LOGPROB,), values=_batch_sizes),
    Tunable("ref_logprob_micro_batch", RISES, (Stage.REFERENCE_LOGPROB,), values=_batch_sizes),
    Tunable("free_cache_engine", FALLS, (*_PASSES, Stage.CHECKPOINT), values=off_and_on),
    Tunable("optimizer_offload", FALLS, _ENGINE_AWAKE, values=off_and_on, is_searched=True),
    Tunable("parameter_offload", FALLS, _ENGINE_AWAKE, values=off_and_on, is_searched=True),
    Tunable("layered_summon", FALLS, (Stage.WEIGHT_SYNC,), values=off_and_on, is_monotonic=False),
    Tunable(
        "critic_micro_batch", RISES, (Stage.CRITIC_UPDATE,), values=_batch_sizes, is_monotonic=False
    ),
    Tunable(
        "rollout_tp_size", FALLS, _ENGINE_AWAKE, values=lambda _: (1, 2, 4, 8), is_monotonic=False
    ),
    Tunable("use_fused_kernels", FALLS, _PASSES, values=off_and_on, is_monotonic=False),
    Tunable("activation_offload", FALLS, _UPDATE, values=off_and_on),
    Tunable("strategy", FALLS, values=lambda _: ("fsdp", "fsdp2"), is_monotonic=False),
    # These have no values to try: they are advised in words, or varied when the user asks.
    Tunable("max_num_seqs", RISES, _GENERATION),
    Tunable("max_num_batched_tokens", RISES, _GENERATION, is_monotonic=False),
    Tunable("enforce_eager", FALLS, _ENGINE_AWAKE, is_monotonic=False),
    Tunable("remove_padding", FALLS, _PASSES, is_monotonic=False),
    Tunable("gradient_checkpointing", FALLS, _UPDATE, is_monotonic=False),
    Tunable("sequence_parallel_size", FALLS, _PASSES, is_monotonic=False),
    Tunable("offload_policy", FALLS, _PASSES, is_monotonic=False),
    Tunable("max_response_length", RISES, _PASSES, changes_training=True),
    Tunable("max_prompt_length", RISES, _PASSES, changes_training=True),
    Tunable("rollout_n", RISES, _PASSES, changes_training=True),
    Tunable("train_batch_size", RISES, _PASSES, changes_training=True),
    Tunable("lora_rank", RISES, _UPDATE, changes_training=True, is_monotonic=False),
)
TUNABLE = {each.name: each for each in TUNABLES}
