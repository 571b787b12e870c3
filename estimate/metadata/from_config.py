"""Compute a model's metadata from its config and the shapes of its tensors."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...protocols.errors import InputError, Problem
from .architecture import Architecture, read_architecture
from .implied_tensors import language_shapes, tower_shapes
from .model_metadata import METADATA_LORA_RANK

_LAYER = re.compile(r".*?(?:^|\.)(?:layers?|h|blocks?)\.(\d+)(?=\.)")
_BUFFER = re.compile(r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|\w+_correction_bias)$")
_ENCODER = re.compile(
    r"(^|\.)(visual|vision\w*|audio\w*|multi_modal_projector|mlp1|vpm|apm|resampler|tts)\."
)
# transformers holds routers and experts as bare parameters.
_NOT_LINEAR = re.compile(r"\.experts\.|\.(gate|router)(\.weight)?$|embed")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.(gate_proj|up_proj|w1|w3)\.weight$")


class Tensor(NamedTuple):
    """The size of one tensor of a checkpoint."""

    shape: tuple[int, ...]
    element_bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def describe(
    given: Mapping[str, Any], tensors: Mapping[str, Tensor] | None, place: str
) -> dict[str, Any]:
    """Compute the sizes in ModelMetadata. Without `tensors`, they are derived from the config."""
    config, assumed = read_architecture(given, place), []
    if tensors is None:
        if config.family is None:
            cause = f"is a {config.model_type!r} model, whose tensors a config alone does not give."
            fix = "give its hub id, a folder with its safetensors files, or --model-metadata."
            raise InputError(Problem(place, cause, fix))
        shapes = language_shapes(config, config.family)
        shapes |= tower_shapes(given, config.hidden_size, place)
        element_bytes = 4 if config.torch_dtype == "float32" else 2
        tensors = {name: Tensor(shape, element_bytes) for name, shape in shapes.items()}
        if any(map(_ENCODER.search, tensors)):
            assumed.append("an encoder whose size is estimated from its config")
    tied = config.tie_word_embeddings
    if tied is None:
        tied = not any(re.search(r"lm_head|embed_out", name) for name in tensors)
    loaded = {name: tensor for name, tensor in tensors.items() if _is_loaded(name, config)}
    has_state = any(re.match(r"mamba_|ssm_", key) for key in given)
    unmodelled = {
        "a quantised checkpoint": given.get("quantization_config"),
        "a text encoder": given.get("is_encoder_decoder"),
        "a recurrent state": has_state and not config.linear_num_value_heads,
    }
    return {
        "model_type": config.model_type,
        **config.sizes,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": tied,
        **_totals(loaded, config, place),
        **_adapters(loaded, config),
        **_features(config),
        "assumed": assumed,
        "unmodelled": [feature for feature, present in unmodelled.items() if present],
    }


def _is_loaded(name: str, config: Architecture) -> bool:
    """Whether transformers loads this tensor. It skips the layers for multi-token prediction."""
    layer = _LAYER.match(name)
    is_extra = layer and not _ENCODER.search(name) and int(layer[1]) >= config.num_hidden_layers
    return not is_extra and not name.startswith("mtp.")


def _totals(tensors: Mapping[str, Tensor], config: Architecture, place: str) -> dict[str, int]:
    layers: Counter[str] = Counter()
    encoder = buffers = largest = 0
    for name, tensor in tensors.items():
        # transformers stacks the gate and up projections of a layer's experts into one tensor.
        stacked = 2 * config.num_experts if _ONE_EXPERT.search(name) else 1
        largest = max(largest, stacked * tensor.elements)
        if _ENCODER.search(name):
            encoder += tensor.elements
        elif layer := _LAYER.match(name):
            layers[layer[0]] += tensor.elements
            buffers += tensor.elements if _BUFFER.search(name) else 0
    if not layers:
        fix = "give a causal language model in Hugging Face's format."
        raise InputError(Problem(place, "has no transformer layers among its tensors.", fix))
    elements = sum(tensor.elements for tensor in tensors.values())
    return {
        "floating_checkpoint_elements": elements,
        "floating_checkpoint_bytes": sum(t.elements * t.element_bytes for t in tensors.values()),
        "largest_transformer_layer_elements": max(layers.values()),
        "largest_weight_tensor_elements": largest,
        "non_transformer_layer_elements": elements - sum(layers.values()),
        "encoder_checkpoint_elements": encoder,
        "layer_buffer_elements": buffers,
        "tensor_count": len(tensors),
    }


def _adapters(tensors: Mapping[str, Tensor], config: Architecture) -> dict[str, Any]:
    by_module: Counter[str] = Counter()
    layers = sum(map(config.has_experts_in, range(config.num_hidden_layers)))
    if layers and (not config.family or config.family.adapted_experts):
        # peft adapts the experts' gate and up together, at twice the rank.
        hidden, count, width = config.hidden_size, config.num_experts, config.expert_width
        per_rank = dict.fromkeys(("gate_proj", "up_proj"), count * (hidden + 2 * width))
        per_rank |= {"down_proj": count * (hidden + width), "gate": count + hidden}
        by_module.update({name: METADATA_LORA_RANK * layers * n for name, n in per_rank.items()})
    for name, (shape, _) in tensors.items():
        is_adaptable = _LAYER.match(name) or _ENCODER.search(name)
        if is_adaptable and len(shape) == 2 and not _NOT_LINEAR.search(name):
            module = name.removesuffix(".weight").rpartition(".")[2]
            by_module[module] += METADATA_LORA_RANK * sum(shape)
    return {
        "all_linear_layer_adapter_elements": by_module.total(),
        "adapter_elements_by_module": dict(by_module),
    }


def _features(config: Architecture) -> dict[str, Any]:
    features: dict[str, Any] = {
        "num_experts": config.num_experts,
        "capped_logits": bool(config.final_logit_softcapping),
    }
    if config.num_experts:
        visited = features["experts_per_token"] = config.num_experts_per_tok
        routed_width = visited * config.expert_width
        features["active_intermediate_size"] = routed_width + config.shared_expert_width
    if config.kv_lora_rank:
        features["latent_kv_size"] = config.kv_lora_rank + config.qk_rope_head_dim
    if layers := sum(map(config.has_linear_attention_in, range(config.num_hidden_layers))):
        recurrent = config.linear_value_width * config.linear_key_head_dim
        convolution = config.convolution_width * (config.linear_conv_kernel_dim - 1)
        features["linear_attention_layers"] = layers
        features["linear_attention_state_elements"] = recurrent + convolution
    return features
