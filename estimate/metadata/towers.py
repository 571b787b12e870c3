"""The size of vision and audio towers, from a config alone. Norms and biases are left out."""

from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, Field

from ...protocols.reading.field_types import Count, Integer
from ...protocols.reading.validation import UserModel, validate
from .architecture import named
from .implied_tensors import Shapes, gated_mlp
from .model_metadata import LayerCount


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
    """The shapes of the towers' tensors. Each projects into the language model's `hidden_size`."""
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
        block = gated_mlp(width, mlp_width)
    shapes = _projector(tower, hidden_size)
    if model_type.startswith("glm4v"):  # its intermediate_size is the projector's
        block = gated_mlp(width, hidden_size)
        shapes = gated_mlp(hidden_size, mlp_width) | {
            "proj": (hidden_size, hidden_size),
            "downsample": (hidden_size, width, (tower.spatial_merge_size or 2) ** 2),
        }
    block |= {"qkv": (3 * width, width), "proj": (width, width)}
    for index in range(tower.depth):
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    patches = (width, 3, tower.temporal_patch_size, tower.patch_size**2)
    return shapes | {"patch_embed": patches, "pos_embed": (tower.num_position_embeddings, width)}


def _projector(tower: _Tower, hidden_size: int) -> Shapes:
    if tower.spatial_merge_size is None:
        return {"projector": (hidden_size, tower.width)}
    merged = tower.width * tower.spatial_merge_size**2
    return {
        f"merger_{index}.{name}": (outputs, merged)
        for index in range(1 + len(tower.deepstack_visual_indexes))
        for name, outputs in (("fc1", merged), ("fc2", hidden_size))
    }
