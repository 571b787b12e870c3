"""Read a language model's config.json, with its family's defaults for the keys that it omits."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field

from ...protocols.reading.field_types import Count, Flag, Integer, Line
from ...protocols.reading.validation import UserModel, validate
from .families import Family, family_of
from .model_metadata import LayerCount

NonNegative = Annotated[Integer, Field(ge=0, le=10**9)]


def named(*keys: str, default: Any = ...) -> Any:
    """Declare a field whose key differs from one model's config to another's."""
    return Field(default, validation_alias=AliasChoices(*keys))


class Architecture(UserModel):
    """The keys of a config that bear on memory."""

    model_config = ConfigDict(extra="ignore")

    model_type: Line | None = None
    hidden_size: Count = named("hidden_size", "n_embd")
    num_hidden_layers: LayerCount = named("num_hidden_layers", "n_layer")
    num_attention_heads: Count = named("num_attention_heads", "n_head")
    vocab_size: Count
    intermediate_size: Count | None = named("intermediate_size", "ffn_dim", default=None)
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    tie_word_embeddings: Flag | None = None
    attention_bias: Flag | None = named("attention_bias", "qkv_bias", default=None)
    attention_out_bias: Flag = False
    mlp_bias: Flag = False
    use_qk_norm: Flag = False
    final_logit_softcapping: float | None = None
    torch_dtype: Line | None = named("torch_dtype", "dtype", default=None)

    num_experts: NonNegative = named(
        "num_experts", "num_local_experts", "n_routed_experts", default=0
    )
    num_experts_per_tok: NonNegative = named("num_experts_per_tok", "experts_per_token", default=2)
    moe_intermediate_size: NonNegative = 0
    shared_expert_intermediate_size: NonNegative = 0
    n_shared_experts: NonNegative = 0
    first_k_dense_replace: NonNegative = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Integer] = Field(default_factory=list)

    kv_lora_rank: Count | None = None
    q_lora_rank: NonNegative = 0
    qk_rope_head_dim: NonNegative = 0
    qk_nope_head_dim: NonNegative = 0
    v_head_dim: NonNegative = 0

    layer_types: list[Line] = Field(default_factory=list)
    full_attention_interval: Count = 4
    linear_num_key_heads: NonNegative = 0
    linear_num_value_heads: NonNegative = 0
    linear_key_head_dim: NonNegative = 0
    linear_value_head_dim: NonNegative = 0
    linear_conv_kernel_dim: Count = 4

    @property
    def family(self) -> Family | None:
        return family_of(self.model_type)

    @property
    def sizes(self) -> dict[str, int]:
        """The shape keys of model_metadata.json."""
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.kv_lora_rank:
            head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim or head_dim
        width = self.intermediate_size or self.moe_intermediate_size or 4 * self.hidden_size
        return {
            "hidden_size": self.hidden_size,
            "intermediate_size": width,
            "num_hidden_layers": self.num_hidden_layers,
            "num_attention_heads": self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": head_dim,
            "vocab_size": self.vocab_size,
        }

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.sizes["intermediate_size"]

    @property
    def shared_expert_width(self) -> int:
        return self.shared_expert_intermediate_size or self.n_shared_experts * self.expert_width

    def has_experts_in(self, layer: int) -> bool:
        is_dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers
        return self.num_experts > 0 and not is_dense and (layer + 1) % self.decoder_sparse_step == 0

    def has_linear_attention_in(self, layer: int) -> bool:
        if not self.linear_num_value_heads:
            return False
        if layer < len(self.layer_types):
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    @property
    def linear_value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def convolution_width(self) -> int:
        """The channels of linear attention's convolution: its queries, keys and values together."""
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.linear_value_width


def read_architecture(config: Mapping[str, Any], place: str) -> Architecture:
    """Read the language model's keys. A multimodal config nests most of them, but not all."""
    nested = config.get("text_config") or config.get("llm_config")
    text = nested if isinstance(nested, dict) else {}
    outer = {
        key: config.get(key) for key in (("model_type", "torch_dtype", "dtype") if text else config)
    }
    # For tied embeddings, transformers obeys the outer key if there is one.
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings")}
    given = {k: v for part in (outer, text, tied) for k, v in part.items() if v is not None}
    family = family_of(str(given.get("model_type", "")))
    return validate(Architecture, dict(family.defaults if family else {}) | given, place)
