"""The shapes of a model's tensors, as transformers would build them from its config."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ConfigDict, Field

from ...protocols.reading.field_types import Count, Integer
from ...protocols.reading.validation import UserModel, validate
from .architecture import Architecture, named
from .families import Family
from .model_metadata import LayerCount, named_linear_shapes

Shapes = dict[str, tuple[int, ...]]


def language_shapes(config: Architecture, family: Family) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {"embed_tokens": (config.vocab_size, hidden), "norm": (hidden,)}
    if not config.tie_word_embeddings:
        shapes["lm_head"] = shapes["embed_tokens"]
    for index in range(config.num_hidden_layers):
        layer: Shapes = {f"norm_{each}": (hidden,) for each in range(family.layer_norms)}
        if config.has_linear_attention_in(index):
            layer |= _linear_attention(config, family)
        else:
            layer |= (_latent_attention if config.kv_lora_rank else _attention)(config, family)
        layer |= (_experts if config.has_experts_in(index) else _dense_mlp)(config, family)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _with_biases(shapes: Shapes, names: Iterable[str]) -> Shapes:
    return shapes | {f"{name}.bias": shapes[name][:1] for name in names}


def _gated_mlp(hidden: int, width: int, prefix: str = "") -> Shapes:
    into: Shapes = {f"{prefix}{name}_proj": (width, hidden) for name in ("gate", "up")}
    return into | {f"{prefix}down_proj": (hidden, width)}


def _attention(config: Architecture, family: Family) -> Shapes:
    linears = named_linear_shapes(config.sizes, family.fused_attention)
    shapes: Shapes = {
        name: shape
        for name, shape in linears.items()
        if not name.startswith(("gate", "up", "down"))
    }
    if family.gated_attention:
        shapes["q_proj"] = (2 * linears["q_proj"][0], config.hidden_size)
    biased = [name for name in shapes if config.attention_bias and name != "o_proj"]
    if config.attention_out_bias or (config.attention_bias and family.output_bias):
        biased.append("o_proj")
    if family.attention_norms == "whole":
        shapes |= {"q_norm": linears["q_proj"][:1], "k_norm": linears["k_proj"][:1]}
    elif family.attention_norms == "head" or config.use_qk_norm:
        shapes |= dict.fromkeys(("q_norm", "k_norm"), (config.sizes["head_dim"],))
    if family.sinks_and_expert_biases:
        shapes["sinks"] = (config.num_attention_heads,)
    return _with_biases(shapes, biased)


def _latent_attention(config: Architecture, _: Family) -> Shapes:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank or 0
    query, query_rank = heads * config.sizes["head_dim"], config.q_lora_rank
    shapes: Shapes = {
        "kv_a_proj_with_mqa": (latent + config.qk_rope_head_dim, hidden),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (config.qk_nope_head_dim + config.v_head_dim), latent),
        "o_proj": (hidden, heads * config.v_head_dim),
    }
    if not query_rank:
        return shapes | {"q_proj": (query, hidden)}
    return shapes | {
        "q_a_proj": (query_rank, hidden),
        "q_a_layernorm": (query_rank,),
        "q_b_proj": (query, query_rank),
    }


def _linear_attention(config: Architecture, family: Family) -> Shapes:
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    convolved, values = config.convolution_width, config.linear_value_width
    outputs = {"qkvz": convolved + values, "ba": 2 * heads}
    if family.split_linear_attention:
        outputs = {"qkv": convolved, "z": values, "b": heads, "a": heads}
    shapes: Shapes = {f"in_proj_{name}": (size, hidden) for name, size in outputs.items()}
    return shapes | {
        "dt_bias": (heads,),
        "A_log": (heads,),
        "conv1d": (convolved, 1, config.linear_conv_kernel_dim),
        "output_norm": (config.linear_value_head_dim,),
        "out_proj": (hidden, values),
    }


def _dense_mlp(config: Architecture, family: Family) -> Shapes:
    hidden, width = config.hidden_size, config.sizes["intermediate_size"]
    shapes = _gated_mlp(hidden, width)
    if family.fused_mlp:
        shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
    return _with_biases(shapes, shapes if config.mlp_bias else ())


def _experts(config: Architecture, family: Family) -> Shapes:
    hidden, count, width = config.hidden_size, config.num_experts, config.expert_width
    shapes: Shapes = {
        "router": (count, hidden),
        "experts.gate_up_proj": (count, 2 * width, hidden),
        "experts.down_proj": (count, hidden, width),
    }
    if family.sinks_and_expert_biases:
        shapes["router.bias"] = (count,)
        shapes["experts.gate_up_proj_bias"] = (count, 2 * width)
        shapes["experts.down_proj_bias"] = (count, hidden)
    if config.shared_expert_width:
        shapes |= _gated_mlp(hidden, config.shared_expert_width, "shared_expert.")
    if config.shared_expert_intermediate_size:
        shapes["shared_expert_gate"] = (1, hidden)
    return shapes


class _Tower(UserModel):
    """The keys of a vision_config or audio_config. The defaults are those of a base ViT."""

    model_config = ConfigDict(extra="ignore")

    width: Count = named("embed_dim", "hidden_size", "d_model", default=768)
    depth: LayerCount = named("depth", "encoder_layers", "num_hidden_layers", default=12)
    mlp_width: Count | None = named("intermediate_size", "encoder_ffn_dim", default=None)
    patch_size: Count = 16
    temporal_patch_size: Count = 1
    spatial_merge_size: Count | None = None
    num_position_embeddings: Count = 1
    deepstack_visual_indexes: list[Integer] = Field(default_factory=list)


def tower_shapes(config: Mapping[str, Any], hidden_size: int, place: str) -> Shapes:
    """The shapes of the vision and audio towers, without their norms and biases."""
    shapes: Shapes = {}
    for kind in ("vision", "audio"):
        if given := config.get(f"{kind}_config"):
            tower = validate(_Tower, given, f"{place}, {kind}_config")
            parts = _tower(tower, str(config.get("model_type")), hidden_size)
            shapes |= {f"{kind}_tower.{name}": shape for name, shape in parts.items()}
    return shapes


def _tower(tower: _Tower, model_type: str, hidden_size: int) -> Shapes:
    width, mlp_width = tower.width, tower.mlp_width or 4 * tower.width
    block: Shapes = {"fc1": (mlp_width, width), "fc2": (width, mlp_width)}
    if model_type == "qwen2_5_vl":
        block = _gated_mlp(width, mlp_width)
    shapes: Shapes = {"projector": (hidden_size, width)}
    if tower.spatial_merge_size is not None:
        merged = width * tower.spatial_merge_size**2
        shapes = {
            f"merger_{index}.{name}": (outputs, merged)
            for index in range(1 + len(tower.deepstack_visual_indexes))
            for name, outputs in (("fc1", merged), ("fc2", hidden_size))
        }
    if model_type.startswith("glm4v"):  # its intermediate_size is the projector's
        block = _gated_mlp(width, hidden_size)
        shapes = _gated_mlp(hidden_size, mlp_width) | {
            "proj": (hidden_size, hidden_size),
            "downsample": (hidden_size, width, (tower.spatial_merge_size or 2) ** 2),
        }
    block |= {"qkv": (3 * width, width), "proj": (width, width)}
    for index in range(tower.depth):
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    patches = (width, 3, tower.temporal_patch_size, tower.patch_size**2)
    return shapes | {"patch_embed": patches, "pos_embed": (tower.num_position_embeddings, width)}
