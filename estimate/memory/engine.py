"""What the rollout engine holds on one GPU, in MiB."""

import re
from dataclasses import dataclass

from ...frameworks.verl.batch_rules import VLLM_LORA_RANKS
from .case import MIB, Case
from .lengths import Lengths
from .roles import BF16, FP32

_LARGEST_CAPTURED_SEQUENCES = 256  # vLLM captures batches up to min(2 × max_num_seqs, 512)

# vLLM's classes for these families never build a separate head for a tied model.
_HEADLESS_FAMILIES = re.compile(r"qwen|olmo|gemma(?!-?[3-9])|cohere|command-r|starcoder2|glm-?4")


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
