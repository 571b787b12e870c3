"""What decides memory in verl beyond a configuration's columns, declared as columns are."""

from typing import Annotated

from ..configuration import MEMORY, WIDENS, Hydra
from ..reading.field_types import Count, Flag, Number
from ..reading.validation import UserModel


class Stack(UserModel):
    """The defaults are as measured. Settings that a prediction only names are kept as text."""

    target_modules: Annotated[str, WIDENS, Hydra("model.target_modules")] = "all-linear"
    gradient_checkpointing: Annotated[
        Flag, WIDENS, Hydra("model.enable_gradient_checkpointing")
    ] = True
    activation_offload: Annotated[str, WIDENS, Hydra("model.enable_activation_offload")] = "false"
    remove_padding: Annotated[Flag, WIDENS, Hydra("model.use_remove_padding")] = True
    use_fused_kernels: Annotated[str, WIDENS, Hydra("model.use_fused_kernels")] = "false"
    use_liger: Annotated[str, WIDENS, Hydra("model.use_liger")] = "false"
    strategy: Annotated[str, WIDENS, Hydra("actor.strategy")] = "fsdp"
    use_dynamic_bsz: Annotated[Flag, WIDENS, Hydra("actor.use_dynamic_bsz")] = False
    max_tokens_per_gpu: Annotated[Count, MEMORY, Hydra("actor.ppo_max_token_len_per_gpu")] = 16384
    entropy_coeff: Annotated[Number, MEMORY, Hydra("actor.entropy_coeff")] = 0
    sequence_parallel: Annotated[str, WIDENS, Hydra("actor.ulysses_sequence_parallel_size")] = "1"
    offload_policy: Annotated[str, WIDENS, Hydra("actor.fsdp_config.offload_policy")] = "false"
    use_orig_params: Annotated[str, WIDENS, Hydra("actor.fsdp_config.use_orig_params")] = "false"
    model_dtype: Annotated[str, WIDENS, Hydra("actor.fsdp_config.model_dtype")] = "fp32"
    enforce_eager: Annotated[str, WIDENS, Hydra("rollout.enforce_eager")] = "false"
    max_num_batched_tokens: Annotated[Count, WIDENS, Hydra("rollout.max_num_batched_tokens")] = 8192
    load_format: Annotated[str, WIDENS, Hydra("rollout.load_format", "dummy")] = "safetensors"
    layered_summon: Annotated[Flag, WIDENS, Hydra("rollout.layered_summon", False)] = True
    multi_turn: Annotated[str, WIDENS, Hydra("rollout.multi_turn.enable")] = "false"
    bucket_mib: Annotated[
        Count, MEMORY, Hydra("rollout.checkpoint_engine.update_weights_bucket_megabytes")
    ] = 2048

    # These follow from several keys.
    logprob_token_cap: int | None = None  # the larger of the two passes' dynamic batches
    differences: tuple[str, ...] = ()  # how it departs from the measured stack, in words

    @property
    def actor_element_bytes(self) -> int:
        return 2 if "16" in self.model_dtype else 4

    @property
    def actor_token_cap(self) -> int | None:
        """With dynamic batches, this takes the place of the micro batch."""
        return self.max_tokens_per_gpu if self.use_dynamic_bsz else None

    @property
    def memory_key(self) -> tuple[object, ...]:
        """Equal for two stacks that a prediction cannot tell apart."""
        flags = self.gradient_checkpointing, self.remove_padding, self.layered_summon
        tokens = self.actor_token_cap, self.logprob_token_cap, self.max_num_batched_tokens
        return self.differences, flags, tokens, self.bucket_mib, self.entropy_coeff != 0

    def differing(self, *differences: str) -> "Stack":
        return self.model_copy(update={"differences": (*self.differences, *differences)})
