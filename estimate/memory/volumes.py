"""The allocations of all of a run's models on one GPU, for an estimate or for either bound."""

import re
from dataclasses import dataclass, replace

from ...frameworks.verl.batch_rules import VLLM_LORA_RANKS
from ...frameworks.verl.releases import uses_legacy_trainer
from .activations import inference_bytes
from .case import MIB, Case, Outlook, defers_reduction
from .fsdp import RoleVolumes, role_volumes, transfer_mib
from .lengths import (
    Lengths,
    expected_lengths,
    micro_batches,
    optimistic_lengths,
    pessimistic_lengths,
)
from .roles import (
    BF16,
    FP32,
    actor_role,
    critic_role,
    has_reference_pass,
    reference_batching,
    reference_role,
    scorer_role,
)

_LARGEST_CAPTURED_SEQUENCES = 256  # vLLM captures batches up to min(2 × max_num_seqs, 512)

# vLLM's classes for these families never build a separate head for a tied model.
_HEADLESS_FAMILIES = re.compile(r"qwen|olmo|gemma(?!-?[3-9])|cohere|command-r|starcoder2|glm-?4")
_LENGTHS = {
    Outlook.LOW: optimistic_lengths,
    Outlook.EXPECTED: expected_lengths,
    Outlook.HIGH: pessimistic_lengths,
}


@dataclass(frozen=True)
class EngineVolumes:
    """What vLLM holds. SGLang is assumed to hold the same."""

    budget: float  # its share of the GPU
    weights: float  # with the LoRA slots
    spare_head: float  # an unused head outside the budget; it sleeps and wakes with the weights
    kv_cache: float  # what the budget leaves; negative if the weights alone exceed it
    kv_needed: float  # for one sequence of max_model_len
    prefill: float
    sampler_logits: float
    captured_sequences: int


def engine_volumes(case: Case, lengths: Lengths) -> EngineVolumes:
    row, model, stack, tp = case.row, case.model, case.stack, case.row.rollout_tp_size
    budget = row.vllm_gpu_memory_utilization * case.usable_mib
    slots = 0.0
    if row.lora_rank and not stack.merge_adapters:
        slot_rank = next((rank for rank in VLLM_LORA_RANKS if rank >= row.lora_rank), row.lora_rank)
        slots = model.adapter_elements(slot_rank)  # for every linear layer, whatever is trained
    weights = (model.parameter_count / tp + slots) * BF16 / MIB
    # The peak of a forward pass is in the MLP: gate, up and their product, beside the residuals.
    token_mib = (3 * model.token_mlp_width / tp + 4 * model.hidden_size) * BF16 / MIB
    cached = row.max_model_len * model.kv_elements_per_token(tp)
    running = min(row.max_num_seqs, row.train_batch_size * row.rollout_n * tp / row.gpu_count)
    captured = min(row.max_num_seqs, _LARGEST_CAPTURED_SEQUENCES)
    # Most vLLM classes allocate a head and then tie it. The freed block stays in the pool.
    is_headless = _HEADLESS_FAMILIES.search((model.model_type or model.model_id).lower())
    head_elements = model.embedding_elements if model.tie_word_embeddings and not is_headless else 0
    return EngineVolumes(
        budget=budget,
        weights=weights,
        spare_head=head_elements / tp * BF16 / MIB,
        kv_cache=budget - weights - stack.max_num_batched_tokens * token_mib,
        kv_needed=(cached + model.state_elements_per_sequence / tp) * BF16 / MIB,
        prefill=min(stack.max_num_batched_tokens, running * lengths.prompt_tokens) * token_mib,
        sampler_logits=running * model.vocab_size * FP32 / MIB,
        captured_sequences=0 if row.enforce_eager else captured,
    )


@dataclass(frozen=True)
class Volumes:
    """All that a run's demand is made of, in MiB."""

    engine: EngineVolumes
    actor: RoleVolumes
    reference: RoleVolumes
    critic: RoleVolumes
    scorer: RoleVolumes
    reward_engine: float  # the budget of a reward model's own engine on the same GPUs
    transfer: float  # the actor's peak during a weight sync
    lingers: bool  # the update's memory is not yet free when the engine wakes


def volumes(case: Case, outlook: Outlook = Outlook.EXPECTED) -> Volumes:
    row, lengths = case.row, _LENGTHS[outlook](case.row)
    defers = defers_reduction(case, outlook)
    role = actor_role(case)
    actor = role_volumes(case, role, lengths, defers)
    if row.lora_rank and has_reference_pass(case):
        tokens, _ = micro_batches(row, lengths, reference_batching(case, role))
        as_reference = inference_bytes(role.model, role.options, tokens, with_entropy=False) / MIB
        actor = replace(actor, inference=max(actor.inference, as_reference))
    reward = case.stack.reward_model
    reward_engine_mib = 0.0
    if reward and reward.in_engine and not reward.own_gpus:
        reward_engine_mib = reward.gpu_memory_utilization * case.usable_mib
    # Memory that lingers after an update was seen only on AMD GPUs under the legacy trainer. Both
    # trainers share the weight sync, so the estimate blames the GPU. The bounds allow for either.
    causes = case.is_amd, uses_legacy_trainer(row)
    lingers = {Outlook.LOW: all(causes), Outlook.EXPECTED: case.is_amd, Outlook.HIGH: any(causes)}
    return Volumes(
        engine=engine_volumes(case, lengths),
        actor=actor,
        reference=role_volumes(case, reference_role(case, role), lengths, defers),
        critic=role_volumes(case, critic_role(case, role), lengths, defers),
        scorer=role_volumes(case, scorer_role(case, role), lengths, defers),
        reward_engine=reward_engine_mib,
        transfer=transfer_mib(case, role, actor),
        lingers=lingers[outlook],
    )
