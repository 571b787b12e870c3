"""The models that FSDP holds in a run: the actor, and maybe a reference, a critic and a scorer."""

from dataclasses import dataclass, replace

from ...frameworks.verl.stack import critic_of, element_bytes, token_caps
from ..metadata.model_metadata import ModelMetadata
from .activations import Division, PassOptions
from .case import Case, Outlook
from .lengths import Batching, Lengths

BF16, FP32 = 2, 4
# An encoder is taken to be built like Qwen-VL's, whose layers have 12 × width² parameters each.
_ENCODER_WIDTH, _PATCHES_PER_TOKEN = 1280, 4
_SAVED_WIDTHS = 20  # what one of its layers keeps without checkpointing, in widths


@dataclass(frozen=True)
class FsdpModel:
    """One model under FSDP, with its own sharding, offload and batches."""

    model: ModelMetadata
    options: PassOptions
    inference: Batching
    training: Batching | None  # None: it is frozen
    shard_count: int
    element_bytes: int
    adapter_elements: float  # 0: every parameter is trained
    parameter_offload: bool
    optimizer_offload: bool
    stays_on_host: bool  # its shard and optimizer stay there, and units are fetched as needed
    reshards_root: bool = False  # if it is frozen, verl frees its root unit after each pass
    computes_entropy: bool = False  # in its passes without gradients

    @property
    def root_elements(self) -> int:
        """The elements outside the layers. A value head replaces the vocabulary's output head."""
        is_replaced = self.options.value_head and not self.options.unused_logits
        if is_replaced and not self.model.tie_word_embeddings:
            return max(0, self.model.root_elements - self.model.embedding_elements)
        return self.model.root_elements

    @property
    def elements(self) -> float:
        outside_root = self.model.parameter_count - self.model.root_elements
        return outside_root + self.root_elements + self.adapter_elements

    @property
    def trained_elements(self) -> float:
        return (self.adapter_elements or self.elements) if self.training else 0


def actor_role(case: Case) -> FsdpModel:
    row, stack, release = case.row, case.stack, case.release
    # The V1 trainer keeps responses in the order in which they ended, which sorts them too.
    sorts = not case.uses_legacy_trainer or (release.legacy_trainer_sorts and stack.balances_batch)
    has_entropy = stack.entropy_coeff != 0 or stack.calculates_entropy
    update_cap, logprob_cap, _ = token_caps(row, stack)
    training = Batching(
        prompts=min(stack.mini_batch_size or row.train_batch_size, row.train_batch_size),
        micro_batch=row.actor_micro_batch,
        token_cap=update_cap,
        sequence_parallel_size=row.sequence_parallel_size,
        padded=not stack.remove_padding,
        pads_to_caps=release.pads_to_caps,
        budget_is_a_limit=release.token_budget_is_a_limit,
        sorted_by_length=sorts,
        longest_in_middle=case.uses_legacy_trainer,
    )
    response_share = row.max_response_length / (row.max_prompt_length + row.max_response_length)
    options = PassOptions(
        lora=row.lora_rank > 0,
        gradient_checkpointing=stack.gradient_checkpointing,
        activation_offload=row.activation_offload,
        fused_kernels=row.use_fused_kernels,
        liger=stack.use_liger,
        entropy_in_loss=has_entropy or release.always_computes_entropy,
        # verl's padded pass neither chunks nor compiles the entropy.
        entropy_chunking=stack.entropy_chunking and stack.remove_padding,
        compiled_entropy=stack.torch_compile and stack.remove_padding,
        temperature_division=_temperature_division(case),
        padded=training.padded,
        response_share=response_share if training.padded and release.pads_to_caps else None,
    )
    return FsdpModel(
        model=case.model,
        options=options,
        inference=_whole_batch(case, training, row.rollout_logprob_micro_batch, logprob_cap),
        training=training,
        shard_count=_shard_count(case, stack.fsdp_size),
        element_bytes=stack.actor_element_bytes,
        adapter_elements=case.model.adapter_elements(row.lora_rank, stack.target_modules),
        parameter_offload=row.parameter_offload,
        optimizer_offload=row.optimizer_offload,
        stays_on_host=stack.offload_policy and row.strategy == "fsdp2",
        computes_entropy=True,
    )


def has_reference_pass(case: Case) -> bool:
    return case.row.use_kl_loss or case.stack.kl_in_reward or case.release.always_has_reference


def reference_batching(case: Case, actor: FsdpModel) -> Batching:
    *_, token_cap = token_caps(case.row, case.stack)
    return _whole_batch(case, actor.inference, case.row.ref_logprob_micro_batch, token_cap)


def reference_role(case: Case, actor: FsdpModel) -> FsdpModel | None:
    """The reference model. With LoRA there is none, as the actor without adapters serves."""
    if case.row.lora_rank or not has_reference_pass(case):
        return None
    return replace(
        _frozen(case, actor, reference_batching(case, actor), case.stack.ref_offload),
        element_bytes=element_bytes(case.stack.ref_dtype),
        computes_entropy=case.release.always_computes_entropy,
    )


def critic_role(case: Case, actor: FsdpModel) -> FsdpModel | None:
    critic = critic_of(case.row, case.stack, case.release)
    if critic is None or actor.training is None:
        return None
    model = case.critic_model or case.model
    training = replace(
        actor.training,
        micro_batch=critic.micro_batch,
        token_cap=critic.token_cap,
        sequence_parallel_size=critic.sequence_parallel_size,
        padded=not critic.remove_padding,
    )
    options = PassOptions(
        lora=critic.lora_rank > 0,
        gradient_checkpointing=critic.gradient_checkpointing,
        value_head=True,
    )
    forward_cap = critic.forward_token_cap or critic.token_cap
    return FsdpModel(
        model=model,
        options=options,
        inference=_whole_batch(case, training, critic.forward_micro_batch, forward_cap),
        training=training,
        shard_count=_shard_count(case, critic.fsdp_size),
        element_bytes=critic.element_bytes,
        adapter_elements=model.adapter_elements(critic.lora_rank),
        parameter_offload=critic.parameter_offload,
        optimizer_offload=critic.optimizer_offload,
        stays_on_host=False,
    )


def scorer_role(case: Case, actor: FsdpModel) -> FsdpModel | None:
    """A reward model under FSDP, as older releases of verl run it."""
    reward = case.stack.reward_model
    if reward is None or reward.in_engine or reward.own_gpus:
        return None
    batching = _whole_batch(case, actor.inference, reward.micro_batch, actor.inference.token_cap)
    batching = replace(batching, padded=not reward.remove_padding)
    return replace(
        _frozen(case, actor, batching, reward.parameter_offload),
        model=case.reward_model or case.model,
        options=PassOptions(value_head=True),
        element_bytes=BF16,
    )


def with_images(case: Case, role: FsdpModel, lengths: Lengths) -> FsdpModel:
    """For the upper bound, a trained model that has an encoder gets prompts that are all image."""
    if lengths.outlook != Outlook.HIGH or not (role.model.encoder_elements and role.training):
        return role
    share = lengths.prompt_tokens / (lengths.prompt_tokens + lengths.response_tokens)
    if any("multi_turn" in each for each in case.stack.differences):  # tools return images too
        share = 1
    layer_inputs = role.model.encoder_elements / (12 * _ENCODER_WIDTH) * _PATCHES_PER_TOKEN * BF16
    kept = layer_inputs * (1 if role.options.gradient_checkpointing else _SAVED_WIDTHS)
    options = replace(
        role.options,
        # Sequence parallelism splits the tokens only after the encoder.
        encoder_bytes=share * kept * role.training.sequence_parallel_size,
        # transformers has no token classifier for most such models, so verl takes trl's value head.
        unused_logits=role.options.value_head,
    )
    return replace(role, options=options)


def _frozen(case: Case, actor: FsdpModel, batching: Batching, is_offloaded: bool) -> FsdpModel:
    """A model that is not trained. From 0.2, verl keeps it on the host whatever its settings."""
    release = case.release
    return replace(
        actor,
        inference=batching,
        training=None,
        adapter_elements=0,
        parameter_offload=is_offloaded,
        stays_on_host=release.keeps_frozen_models_on_host,
        reshards_root=case.row.strategy in release.reshards_frozen_root and case.row.gpu_count > 1,
        computes_entropy=False,
    )


def _whole_batch(case: Case, like: Batching, micro_batch: int, token_cap: int | None) -> Batching:
    prompts = case.row.train_batch_size
    return replace(like, prompts=prompts, micro_batch=micro_batch, token_cap=token_cap)


def _shard_count(case: Case, fsdp_size: int) -> int:
    return fsdp_size if 0 < fsdp_size < case.row.gpu_count else case.row.gpu_count


def _temperature_division(case: Case) -> Division:
    """How the logits are divided by the temperature."""
    how = case.release.divides_by_temperature
    if how == "copy_unless_1":
        return "copy" if case.stack.scales_logits else "none"
    return how
