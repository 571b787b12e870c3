"""The settings that decide memory in verl and have no column. keys.py has their keys."""

from typing import Any, NamedTuple

from ...protocols.configuration import Configuration
from ...protocols.reading.validation import UserModel
from .releases import Release, verl_release
from .which_release import ReleaseChoice

CRITIC_TOKEN_CAP = 32768


class Critic(UserModel):
    """PPO's value model, which is trained on the actor's GPUs."""

    model_id: str | None = None  # None: the actor's
    lora_rank: int = 0
    micro_batch: int  # sequences on each GPU, in its update
    forward_micro_batch: int  # likewise, while it computes values
    token_cap: int | None = None  # with dynamic batches, this replaces both
    forward_token_cap: int | None = None  # None: the same as in its update
    parameter_offload: bool = False
    optimizer_offload: bool = False
    gradient_checkpointing: bool = True
    remove_padding: bool = True
    sequence_parallel_size: int = 1
    fsdp_size: int = -1
    element_bytes: int = 4


class RewardModel(UserModel):
    """A model that scores responses: in an inference engine, or in older releases under FSDP."""

    model_id: str | None = None  # None: the actor's
    in_engine: bool = True
    own_gpus: bool = False  # it then takes nothing from the actor's GPUs
    micro_batch: int = 1  # under FSDP
    remove_padding: bool = True  # under FSDP
    parameter_offload: bool = True  # in an engine: it sleeps while the others work
    tensor_parallel_size: int = 2  # in an engine
    gpu_memory_utilization: float = 0.5  # in an engine


class OtherReading(NamedTuple):
    """How another release would read the same launch: names, each with its value here and there."""

    columns: tuple[tuple[str, Any, Any], ...]  # a max_model_len of 0 is the model's context
    fields: tuple[tuple[str, Any, Any], ...]  # of the stack


class Stack(UserModel):
    """A launch's settings beside its columns. The defaults are those of the measured runs."""

    target_modules: tuple[str, ...] = ("all-linear",)
    gradient_checkpointing: bool = True
    remove_padding: bool = True
    use_liger: bool = False
    merge_adapters: bool = False
    entropy_coeff: float = 0
    entropy_chunking: bool = False
    torch_compile: bool = True
    offload_policy: bool = False
    reshard_after_forward: bool = True
    fsdp_size: int = -1  # -1: all the GPUs
    model_dtype: str = "fp32"
    ref_offload: bool = True
    ref_dtype: str = "fp32"
    balances_batch: bool = True
    calculates_entropy: bool = False  # in the update, even if the loss has none
    kl_in_reward: bool = False
    engine: str = "vllm"  # of the rollout
    max_num_batched_tokens: int = 8192
    chunked_prefill: bool = True
    load_format: str = "safetensors"
    bucket_mib: int = 2048
    multi_stage_wake_up: bool = False
    graph_sizes: tuple[int, ...] = ()  # the batches that vLLM captures; empty: its own choice
    nodes: int = 1
    defer_gradient_reduction: bool = False  # in the releases that have this key

    # These follow from several keys.
    mini_batch_size: int | None = None  # prompts in one update; None: the whole batch
    logprob_token_cap: int | None = None  # None: the same as the actor's
    ref_token_cap: int | None = None  # likewise
    scales_logits: bool = False  # the temperature is not 1
    validation_sequences: int | None = 0  # in one batch; 0: no validation; None: not known
    release_choice: ReleaseChoice = ReleaseChoice()  # ask a `Case`, since a row may name another
    other_readings: tuple[OtherReading, ...] = ()  # one for each of `release_choice.others`
    critic: Critic | None = None  # a user's own; None: the one that rlvram launches
    critic_changes: tuple[tuple[str, Any], ...] = ()  # fields of the one that rlvram launches
    reward_model: RewardModel | None = None
    differences: tuple[str, ...] = ()  # what is not modelled and widens the bound, in words
    objections: tuple[str, ...] = ()  # what was not read or may be refused; it rules out `fits`
    notes: tuple[str, ...] = ()  # what was assumed, as sentences for the user
    may_be_fork: bool = False  # its verl may accept what the release refuses
    has_trained: bool = False  # a log shows that verl accepted these very settings
    winning_keys: tuple[tuple[str, str], ...] = ()  # by column, where it is not the usual key

    # These decide no memory, but whether advice may change how a batch is split.
    loss_settings: tuple[tuple[str, str], ...] = ()  # by key; see split_loss.py

    @property
    def actor_element_bytes(self) -> int:
        return element_bytes(self.model_dtype)

    @property
    def memory_key(self) -> tuple[object, ...]:
        """Equal for two stacks that a prediction cannot tell apart."""
        others = (
            "notes",
            "loss_settings",
            "release_choice",
            "other_readings",
            "may_be_fork",
            "winning_keys",
            "has_trained",
        )
        own = (value for name, value in vars(self).items() if name not in others)
        return (*own, self.release_choice.changes)

    def differing(self, *differences: str) -> "Stack":
        return self.model_copy(update={"differences": (*self.differences, *differences)})

    def objecting(self, *objections: str) -> "Stack":
        return self.model_copy(update={"objections": (*self.objections, *objections)})

    def noting(self, *notes: str) -> "Stack":
        return self.model_copy(update={"notes": (*self.notes, *notes)})


def element_bytes(dtype: str) -> int:
    return 2 if "16" in dtype else 4


def token_caps(row: Configuration, stack: Stack) -> tuple[int | None, int | None, int | None]:
    """The token budgets of the actor's update, its log-probabilities and the reference model.

    None means that the pass uses micro batches instead.
    """
    actor = row.max_tokens_per_gpu if row.use_dynamic_bsz else None
    return actor, stack.logprob_token_cap or actor, stack.ref_token_cap or actor


def critic_of(row: Configuration, stack: Stack, release: Release | None = None) -> Critic | None:
    """The user's critic, or else the one that rlvram launches: the actor's model, without LoRA."""
    if row.algorithm != "ppo":
        return None
    if stack.critic:
        return stack.critic
    is_always_dynamic = (release or verl_release(row.verl_version)).has_engine_workers
    launched = Critic(
        micro_batch=row.actor_micro_batch,
        forward_micro_batch=row.actor_micro_batch,
        token_cap=token_caps(row, stack)[0] or (CRITIC_TOKEN_CAP if is_always_dynamic else None),
        parameter_offload=row.parameter_offload,
        optimizer_offload=row.optimizer_offload,
        sequence_parallel_size=row.sequence_parallel_size,
    )
    return launched.model_copy(update=dict(stack.critic_changes))
