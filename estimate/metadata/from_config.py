"""A model's metadata from its config and the shapes of its tensors."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import AliasChoices, ConfigDict, Field

from ...protocols.errors import InputError, Problem
from ...protocols.reading.field_types import Count, Flag, Line
from ...protocols.reading.validation import UserModel, validate
from .model_metadata import METADATA_LORA_RANK, LayerCount, linear_shapes

_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers?|h|blocks?)\.\d+)\.")
_BUFFER = re.compile(r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq)$")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class Tensor(NamedTuple):
    """The size of one tensor of a checkpoint."""

    shape: tuple[int, ...]
    element_bytes: int


class _Family(NamedTuple):
    tied_by_default: bool = False
    layer_norms: int = 2
    fused: bool = False
    qkv_bias: bool = False
    head_norms: bool = False


# The families whose tensors follow from a config. Any other needs its checkpoint's headers.
_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "granite"), _Family()),
    "qwen2": _Family(qkv_bias=True),
    "qwen3": _Family(head_norms=True),
    "phi3": _Family(fused=True),
    "smollm3": _Family(tied_by_default=True),
    "gemma": _Family(tied_by_default=True),
    "gemma2": _Family(tied_by_default=True, layer_norms=4),
    "gemma3_text": _Family(tied_by_default=True, layer_norms=4, head_norms=True),
}


def _named(*keys: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*keys))


class _Config(UserModel):
    model_config = ConfigDict(extra="ignore")

    model_type: Line | None = None
    hidden_size: Count = _named("hidden_size", "n_embd")
    num_hidden_layers: LayerCount = _named("num_hidden_layers", "n_layer")
    num_attention_heads: Count = _named("num_attention_heads", "n_head")
    vocab_size: Count
    intermediate_size: Count | None = _named("intermediate_size", "ffn_dim", default=None)
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    tie_word_embeddings: Flag | None = None
    attention_bias: Flag = False
    mlp_bias: Flag = False
    torch_dtype: Line | None = _named("torch_dtype", "dtype", default=None)


def describe(
    given: Mapping[str, Any], tensors: Mapping[str, Tensor] | None, place: str
) -> dict[str, Any]:
    """The size keys of model_metadata.json. Without `tensors`, the config implies them."""
    text_config = given.get("text_config")
    config = validate(_Config, text_config if isinstance(text_config, dict) else given, place)
    sizes = {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size or 4 * config.hidden_size,
        "num_hidden_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": config.head_dim or config.hidden_size // config.num_attention_heads,
        "vocab_size": config.vocab_size,
    }
    if tensors is None:
        tensors = dict(_implied_tensors(config, sizes, place))
    tied = config.tie_word_embeddings
    if tied is None:
        tied = not any(re.search(r"lm_head|embed_out", name) for name in tensors)
    return {
        "model_type": config.model_type,
        **sizes,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": tied,
        **_count(tensors, place),
        "unmodelled": list(_unmodelled(given)),
    }


def _count(tensors: Mapping[str, Tensor], place: str) -> dict[str, int]:
    elements = {name: math.prod(tensor.shape) for name, tensor in tensors.items()}
    layers: Counter[str] = Counter()
    adapter = buffers = 0
    for name, (shape, _) in tensors.items():
        if layer := _LAYER.match(name):
            layers[layer[1]] += elements[name]
            adapter += METADATA_LORA_RANK * sum(shape) if len(shape) == 2 else 0
            buffers += elements[name] if _BUFFER.search(name) else 0
    if not layers:
        fix = "give a causal language model in Hugging Face's format."
        raise InputError(Problem(place, "has no transformer layers among its tensors.", fix))
    return {
        "floating_checkpoint_elements": sum(elements.values()),
        "floating_checkpoint_bytes": sum(elements[n] * t.element_bytes for n, t in tensors.items()),
        "largest_transformer_layer_elements": max(layers.values()),
        "largest_weight_tensor_elements": max(elements.values()),
        "non_transformer_layer_elements": sum(elements.values()) - sum(layers.values()),
        "all_linear_layer_adapter_elements": adapter,
        "layer_buffer_elements": buffers,
        "tensor_count": len(tensors),
    }


def _implied_tensors(
    config: _Config, sizes: Mapping[str, int], place: str
) -> Iterator[tuple[str, Tensor]]:
    family = _FAMILIES.get(config.model_type or "llama")
    if family is None:
        cause = f"is a {config.model_type!r} model, whose tensors a config alone does not give."
        fix = "give its hub id, or a folder with its safetensors files."
        raise InputError(Problem(place, cause, fix))
    hidden, head_dim = config.hidden_size, sizes["head_dim"]
    linears = linear_shapes(sizes, family.fused)
    biased = linears[: 4 if config.attention_bias else 3 * family.qkv_bias]
    biased += linears[4:] * config.mlp_bias
    layer: list[tuple[int, ...]] = [*linears, *((outputs,) for outputs, _ in biased)]
    layer += [(hidden,)] * family.layer_norms + [(head_dim,)] * 2 * family.head_norms
    shapes: dict[str, tuple[int, ...]] = {
        "embed_tokens": (config.vocab_size, hidden),
        "norm": (hidden,),
    }
    tied = config.tie_word_embeddings
    if not (family.tied_by_default if tied is None else tied):
        shapes["lm_head"] = shapes["embed_tokens"]
    for index in range(config.num_hidden_layers):
        shapes |= {f"layers.{index}.{position}": shape for position, shape in enumerate(layer)}
    element_bytes = 4 if config.torch_dtype == "float32" else 2
    return ((name, Tensor(shape, element_bytes)) for name, shape in shapes.items())


def _unmodelled(config: Mapping[str, Any]) -> Iterator[str]:
    if any(config.get(key) for key in _EXPERT_KEYS):
        yield "a mixture of experts"
    if config.get("quantization_config"):
        yield "a quantised checkpoint"
    if any(config.get(key) for key in ("vision_config", "audio_config", "is_encoder_decoder")):
        yield "an encoder"
    if any(re.match(r"mamba_|ssm_|linear_(key|conv)", key) for key in config):
        yield "a recurrent state"
