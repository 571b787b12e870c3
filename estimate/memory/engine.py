"""What the rollout engine holds on one GPU, in MiB."""

import re
from dataclasses import dataclass

from ...frameworks.verl.batch_rules import VLLM_LORA_RANKS
from .case import MIB, Case, Outlook
from .engine_kinds import EngineKind, Share, engine_kinds
from .lengths import Lengths
from .roles import BF16, FP32

LOW, EXPECTED, HIGH = Outlook.LOW, Outlook.EXPECTED, Outlook.HIGH

# What vLLM's profile takes from the KV cache. The most of each goes into the floor of the cache.
_CONTEXTS_MIB = {LOW: 2200, EXPECTED: 1650, HIGH: 500}  # of all processes, with NCCL's buffers
_GRAPH_MIB_PER_SEQUENCE = {LOW: 8, EXPECTED: 6, HIGH: 2}
_SORTING_COPIES = {LOW: 10, EXPECTED: 9, HIGH: 0}  # of fp32 logits, with a sort's 64-bit indices
_SAMPLING_COPIES = {LOW: 4, EXPECTED: 4, HIGH: 0}
# An image or video of 16,384 tokens has 65,536 patches, with some 64 KiB of activations each.
_ENCODER_PROFILE_MIB = {LOW: 4096, EXPECTED: 0, HIGH: 0}

_LARGEST_CAPTURED_SEQUENCES = 256  # vLLM captures batches up to min(2 × max_num_seqs, 512)
_SEQUENCES_PER_GRAPH = 4  # so there is one graph for every four of max_num_seqs
_MEASURED_LAYERS = 28, 40  # a graph stores the kernel launches of every layer
_LARGE_GPU_MIB = 70 * 1024

PROCESS_MIB = 500  # a CUDA context
_MOST_SLEEPING_SGLANG_MIB = 4600  # its process, in ten public out-of-memory errors
# SGLang's largest captured batch: below a GPU size in GiB, for tensor parallel 1 to 3 and from 4.
_SGLANG_CAPTURES = ((20, 8, 8), (35, 24, 80), (60, 32, 160), (160, 256, 512))

# vLLM's classes for these families never build a separate head for a tied model.
_HEADLESS_FAMILIES = re.compile(r"qwen|olmo|gemma(?!-?[3-9])|cohere|command-r|starcoder2|glm-?4")


@dataclass(frozen=True)
class EngineVolumes:
    """What vLLM or SGLang holds."""

    budget: float  # the utilization times the GPU; some engines take less
    weights: float  # with the LoRA slots
    spare_head: float  # an unused head outside the budget; it sleeps and wakes with the weights
    kv_cache: float  # what the share leaves; negative if the weights alone exceed it
    kv_needed: float  # for one sequence of max_model_len
    prefill: float
    sampler_logits: float
    captured_sequences: float  # the size of vLLM's graphs, as max_num_seqs of a measured model
    warm_up: float  # the part of the budget that the sampler takes back as the engine starts
    residue: float  # what never sleeps, compared with a vLLM server in eager mode
    bucket: float  # the buffer through which a vLLM server receives weights
    cache_at_first_sync: float  # the KV cache, if it is on the GPU while the weights arrive
    cache_at_sync: float  # likewise, in later steps
    kept_cache: float  # the KV cache, if it stays on the GPU during training
    keeps_weights: bool  # during training
    checks_free_memory: bool


def engine_volumes(case: Case, lengths: Lengths, trainer_mib: float) -> EngineVolumes:
    """Size the engine, which finds `trainer_mib` of the trainer's tensors as it starts."""
    row, model, tp, outlook = case.row, case.model, case.row.rollout_tp_size, lengths.outlook
    kinds, pick = engine_kinds(case, outlook), min if outlook == LOW else max
    weights, kv_needed = _weights_mib(case), _kv_needed_mib(case, outlook)
    # The peak of a forward pass is in the MLP: gate, up and their product, beside the residuals.
    token_mib = (3 * model.token_mlp_width / tp + 4 * model.hidden_size) * BF16 / MIB
    forward = case.stack.max_num_batched_tokens * token_mib
    logits = model.vocab_size * FP32 / MIB
    encoder = _ENCODER_PROFILE_MIB[outlook] if model.encoder_elements else 0

    caches: dict[EngineKind, float] = {}
    warm_ups = []
    for kind in kinds:
        copies = (_SORTING_COPIES if kind.sorts_logits else _SAMPLING_COPIES)[outlook]
        sampler = copies * _most_sequences(case, kind) * logits
        profile = max(forward, sampler)
        warm_ups.append(profile - forward if kind.warms_up_sampler else 0)
        peak = max(profile, encoder)
        caches[kind] = _kv_cache_mib(case, kind, outlook, trainer_mib, weights, peak)

    def cache_where(*is_held: bool) -> float:
        held = zip(caches.values(), is_held, strict=True)
        return pick(max(mib, kv_needed) if holds else 0 for mib, holds in held)

    sleeps = _sleeps(case, outlook)
    keeps = [not (row.free_cache_engine if kind.is_patched else sleeps) for kind in kinds]
    at_sync = [keep or not kind.wakes_in_stages for kind, keep in zip(kinds, keeps, strict=True)]
    # The patched vLLM frees the cache that it starts with only after the first rollout.
    at_first = [held or kind.is_patched for kind, held in zip(kinds, at_sync, strict=True)]

    running = min(
        pick(_most_sequences(case, kind) for kind in kinds),
        _largest_batch(case, outlook) * tp / row.gpu_count,
    )
    is_sglang = case.stack.engine == "sglang"
    is_server = not is_sglang and not case.release.vllm_shares_process
    residue = _sglang_residue_mib(case, outlook) if is_sglang else 0
    if not (is_sglang or is_server) and outlook == EXPECTED:
        residue = -PROCESS_MIB  # it uses the trainer's context
    return EngineVolumes(
        budget=row.vllm_gpu_memory_utilization * case.usable_mib,
        weights=weights,
        spare_head=0 if is_sglang else _spare_head_mib(case),
        kv_cache=pick(caches.values()),
        kv_needed=kv_needed,
        prefill=min(forward, running * lengths.prompt_tokens * token_mib),
        sampler_logits=running * logits,
        captured_sequences=pick(_captured_sequences(case, kind, outlook) for kind in kinds),
        warm_up=pick(warm_ups),
        residue=residue,
        bucket=case.stack.bucket_mib if is_server else 0,
        cache_at_first_sync=cache_where(*at_first),
        cache_at_sync=cache_where(*at_sync),
        kept_cache=cache_where(*keeps),
        keeps_weights=not sleeps,
        checks_free_memory=pick(kind.checks_free_memory for kind in kinds),
    )


def _kv_cache_mib(
    case: Case, kind: EngineKind, outlook: Outlook, trainer: float, weights: float, profile: float
) -> float:
    """What the engine's share leaves for the cache. `profile` is its trial pass's peak."""
    share, in_use = case.row.vllm_gpu_memory_utilization, trainer + _CONTEXTS_MIB[outlook]
    if kind.share == Share.ENGINE_OF_FREE:
        return share * (case.usable_mib - in_use) - weights
    if kind.share == Share.CACHE_OF_FREE:
        return share * (case.usable_mib - in_use - weights - profile)
    others = in_use if kind.share == Share.ALL_OF_DEVICE else 0
    if kind.graphs_in_share:
        others += _GRAPH_MIB_PER_SEQUENCE[outlook] * _captured_sequences(case, kind, outlook)
    return share * case.usable_mib - others - weights - profile


def _sleeps(case: Case, outlook: Outlook) -> bool:
    # Until 0.5, CUDA graphs needed free_cache_engine=False, and vLLM slept anyway. A launch with
    # that time's load format may come from a project's own copy, which is older than its number.
    may_be_older = outlook == LOW and "dtensor" in case.stack.load_format
    return case.row.free_cache_engine or case.release.engine_always_sleeps or may_be_older


def _weights_mib(case: Case) -> float:
    rank, slots = case.row.lora_rank, 0.0
    if rank and not case.stack.merge_adapters:
        slot_rank = next((each for each in VLLM_LORA_RANKS if each >= rank), rank)
        slots = case.model.adapter_elements(slot_rank)  # every linear layer, whatever is trained
    return (case.model.parameter_count / case.row.rollout_tp_size + slots) * BF16 / MIB


def _spare_head_mib(case: Case) -> float:
    """Most vLLM classes allocate a head and then tie it. The freed block stays in the pool."""
    model = case.model
    is_headless = _HEADLESS_FAMILIES.search((model.model_type or model.model_id).lower())
    elements = model.embedding_elements if model.tie_word_embeddings and not is_headless else 0
    return elements / case.row.rollout_tp_size * BF16 / MIB


def _kv_needed_mib(case: Case, outlook: Outlook) -> float:
    row, model, tokens = case.row, case.model, case.row.max_model_len
    if case.stack.engine == "sglang":  # it starts with any cache, and cuts responses to fit
        response = 0 if outlook == HIGH else row.max_response_length
        tokens = min(tokens, row.max_prompt_length + response)
    cached = tokens * model.kv_elements_per_token(row.rollout_tp_size)
    return (cached + model.state_elements_per_sequence / row.rollout_tp_size) * BF16 / MIB


def _most_sequences(case: Case, kind: EngineKind) -> int:
    """The most sequences that the engine runs at once."""
    if case.release.passes_max_num_seqs:
        return case.row.max_num_seqs
    on_small, on_large = kind.default_sequences
    return on_large if case.usable_mib >= _LARGE_GPU_MIB else on_small


def _largest_batch(case: Case, outlook: Outlook) -> float:
    """The most sequences that all engines get at once. Validation sends its whole set."""
    row, validation = case.row, case.stack.validation_sequences
    if validation == 0 and (row.val_before_train or row.test_freq > 0):
        validation = row.val_max_samples if row.val_max_samples > 0 else None
    unknown = 0 if outlook == LOW else float("inf")
    return max(row.train_batch_size * row.rollout_n, unknown if validation is None else validation)


def _captured_sequences(case: Case, kind: EngineKind, outlook: Outlook) -> float:
    if case.row.enforce_eager or case.stack.engine == "sglang":
        return 0
    sequences: float = _LARGEST_CAPTURED_SEQUENCES
    if not kind.always_captures_most:
        sequences = min(sequences, _most_sequences(case, kind))
    if sizes := case.stack.graph_sizes:
        # Some versions read a single size as the largest of their usual series.
        is_series = len(sizes) == 1 and outlook != LOW
        sequences = sizes[0] / 2 if is_series else _SEQUENCES_PER_GRAPH * len(sizes)
    layers, (fewest, most) = case.model.num_hidden_layers, _MEASURED_LAYERS
    return sequences * (min(1, layers / fewest) if outlook == LOW else max(1, layers / most))


def _sglang_residue_mib(case: Case, outlook: Outlook) -> float:
    """Its graphs and NCCL's buffers, which never sleep."""
    tp, gib = case.row.rollout_tp_size, case.usable_mib / 1024
    _, few, many = next((row for row in _SGLANG_CAPTURES if gib < row[0]), _SGLANG_CAPTURES[-1])
    captured = 0 if case.row.enforce_eager else few if tp < 4 else many
    own_estimate = 2 * captured + 128 * (tp - 1)  # what SGLang sets aside for them
    if outlook == HIGH:
        return max(_MOST_SLEEPING_SGLANG_MIB - PROCESS_MIB, PROCESS_MIB + 2.5 * own_estimate)
    # The floor's constants have no context for the engine. The errors show twice its own estimate.
    return PROCESS_MIB + own_estimate * (1 if outlook == LOW else 2)
