"""How large each allocation on one GPU is, in MiB. Nothing here is fitted."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from ...protocols.configuration import Configuration
from ...protocols.verl.batch_rules import VLLM_LORA_RANKS
from ...protocols.verl.stack import Stack
from ...protocols.vocabulary import Label
from ..metadata.model_metadata import ModelMetadata
from .lengths import Lengths, expected_lengths
from .load_holes import load_holes_mib

MEASURED_CAPACITY_MIB = 40960
DRIVER_RESERVED_MIB = 492  # NVML's total less CUDA's, on the measured GPU
PAGE_CACHE_FACTOR = 2  # the measured 7B runs used up to twice their anonymous host memory
_MIB = 2**20
_BF16, _FP32 = 2, 4
_LARGEST_CAPTURED_SEQUENCES = 256  # vLLM captures batches up to min(2 × max_num_seqs, 512)

# vLLM's classes for these families never build a separate head for a tied model.
_HEADLESS_FAMILIES = re.compile(r"qwen|olmo|gemma(?!-?[3-9])|cohere|command-r|starcoder2|glm-?4")


@dataclass(frozen=True)
class Case:
    """Everything that one prediction depends on."""

    row: Configuration
    model: ModelMetadata
    stack: Stack

    @property
    def capacity_mib(self) -> int:
        return self.row.device_capacity_mib or MEASURED_CAPACITY_MIB

    @property
    def margin_limit_mib(self) -> int:
        return self.row.margin_limit_mib or self.capacity_mib * 95 // 100

    def with_columns(self, **columns: Any) -> "Case":
        return replace(self, row=self.row.model_copy(update=columns))

    def label_at(self, peak_mib: float) -> Label:
        if peak_mib > self.capacity_mib:
            return Label.MEMORY_FAILURE
        return Label.ABOVE_MARGIN if peak_mib > self.margin_limit_mib else Label.WITHIN_MARGIN


@dataclass(frozen=True)
class EngineVolumes:
    """What vLLM holds, in MiB."""

    budget: float  # its share of the GPU
    weights: float  # with the LoRA slots
    spare_head: float  # outside the budget; it sleeps and wakes with the weights
    kv_cache: float  # what the budget leaves; negative if the weights alone exceed it
    kv_needed: float  # for one sequence of max_model_len
    prefill: float
    sampler_logits: float
    captured_sequences: int


@dataclass(frozen=True)
class ActorVolumes:
    """What the FSDP actor holds, in MiB."""

    shard: float
    load_holes: float
    root: float  # the unsharded embeddings and head
    optimizer: float
    gather: float  # what collecting the adapters adds to a shard on the GPU
    logprob: float
    update: float


def volumes(case: Case, lengths: Lengths | None = None) -> tuple[EngineVolumes, ActorVolumes]:
    """At the expected token lengths, unless others are given."""
    lengths = lengths or expected_lengths(case.row)
    return engine_volumes(case, lengths), actor_volumes(case, lengths)


def engine_volumes(case: Case, lengths: Lengths) -> EngineVolumes:
    row, model, tp = case.row, case.model, case.row.rollout_tp_size
    budget = row.vllm_gpu_memory_utilization * (case.capacity_mib - DRIVER_RESERVED_MIB)
    slot_rank = next((rank for rank in VLLM_LORA_RANKS if rank >= row.lora_rank), row.lora_rank)
    weights = (model.parameter_count / tp + model.adapter_elements(slot_rank)) * _BF16 / _MIB
    # The peak of a forward pass is in the MLP: gate, up and their product, beside the residuals.
    token = (3 * model.intermediate_size / tp + 4 * model.hidden_size) * _BF16 / _MIB
    kv_heads = max(1, model.num_key_value_heads / tp)
    kv_token = 2 * model.num_hidden_layers * kv_heads * model.head_dim * _BF16 / _MIB
    running = min(row.max_num_seqs, row.train_batch_size * row.rollout_n * tp / row.gpu_count)
    batched_tokens = case.stack.max_num_batched_tokens
    return EngineVolumes(
        budget=budget,
        weights=weights,
        spare_head=_builds_spare_head(model) * model.embedding_elements / tp * _BF16 / _MIB,
        kv_cache=budget - weights - batched_tokens * token,
        kv_needed=row.max_model_len * kv_token,
        prefill=min(batched_tokens, running * lengths.prompt_tokens) * token,
        sampler_logits=running * model.vocab_size * _FP32 / _MIB,
        captured_sequences=min(row.max_num_seqs, _LARGEST_CAPTURED_SEQUENCES),
    )


def _builds_spare_head(model: ModelMetadata) -> bool:
    """Most vLLM classes allocate a head and then tie it; the freed block stays in the pool."""
    family = (model.model_type or model.model_id).lower()
    return model.tie_word_embeddings and not _HEADLESS_FAMILIES.search(family)


def actor_volumes(case: Case, lengths: Lengths) -> ActorVolumes:
    row, model, stack = case.row, case.model, case.stack
    element = stack.actor_element_bytes / _MIB
    adapter = model.adapter_elements(row.lora_rank) * element
    layers = model.layer_elements * element + adapter
    root = model.root_elements * element
    layer = model.largest_transformer_layer_elements * element
    holes = load_holes_mib(model, row.gpu_count, stack.actor_element_bytes)
    holes = max(0, holes - adapter / row.gpu_count)  # the adapters' small shards go into them

    # To find the adapters verl takes a state dict, which copies the shard of every layer. The
    # copies reuse the blocks of units that were gathered before, and holes if there are any.
    copies = layers / row.gpu_count
    gather = max(copies - (0 if row.parameter_offload else holes), root + layer)
    if not stack.layered_summon:
        gather = copies + layers + root

    # A pass holds the root and two layers, unsharded in bf16.
    gathered = (root + 2 * layer) * _BF16 / stack.actor_element_bytes
    logits = model.vocab_size * _BF16 / _MIB
    one_layer = (4 * model.intermediate_size + 8 * model.hidden_size) * _BF16 / _MIB
    saved = model.hidden_size * _BF16 / _MIB if stack.gradient_checkpointing else one_layer
    # Logits and their gradient or scaled copy; entropy adds a softmax in fp32.
    update_token = model.num_hidden_layers * saved + one_layer + 2 * logits
    update_token += (stack.entropy_coeff != 0) * 2 * logits
    logprob_batch = max(row.rollout_logprob_micro_batch, row.ref_logprob_micro_batch)
    logprob_tokens = _micro_batch_tokens(case, lengths, logprob_batch, stack.logprob_token_cap)
    update_tokens = _micro_batch_tokens(case, lengths, row.actor_micro_batch, stack.actor_token_cap)
    return ActorVolumes(
        shard=(layers + root) / row.gpu_count,
        load_holes=holes,
        root=root,
        optimizer=2 * adapter / row.gpu_count,
        gather=gather,
        logprob=gathered + logprob_tokens * max(4 * logits, one_layer),
        update=gathered + adapter / row.gpu_count + update_tokens * update_token,
    )


def host_memory_mib(case: Case) -> float:
    """Each GPU's sleeping vLLM weights, and a whole actor for each while adapters are gathered."""
    row, model = case.row, case.model
    actor = model.parameter_count * case.stack.actor_element_bytes
    engine = row.free_cache_engine * model.parameter_count * _BF16 / row.rollout_tp_size
    return (row.gpu_count * (actor + engine) + row.parameter_offload * actor) / _MIB


def _micro_batch_tokens(case: Case, lengths: Lengths, size: int, token_cap: int | None) -> float:
    """Of a step's largest micro batch: two deviations above the mean, at half a response each."""
    row = case.row
    if token_cap:
        size = max(1, row.train_batch_size * row.rollout_n // row.gpu_count)
    padded = size * (row.max_prompt_length + row.max_response_length)
    mean = size * (lengths.prompt_tokens + lengths.response_tokens)
    real = min(padded, mean + math.sqrt(size) * lengths.response_tokens)
    return min(real if case.stack.remove_padding else padded, token_cap or math.inf)
