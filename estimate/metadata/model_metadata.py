"""The sizes of a model, in the keys of data/model_metadata.json."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, model_validator

from ...protocols.errors import map_or_refuse
from ...protocols.reading.documents import read_document
from ...protocols.reading.field_types import Count, Flag, Integer, Line
from ...protocols.reading.validation import UserModel, validate

METADATA_LORA_RANK = 64
Elements = Annotated[Integer, Field(ge=1, le=10**14)]
LayerCount = Annotated[Integer, Field(ge=1, le=2000)]
Size = Annotated[Integer, Field(ge=0, le=10**14)]
ALL_LINEAR = "all-linear"

# Outside the layers, a remainder below this share of the embeddings is norms, biases or position
# embeddings. A larger one is an encoder.
_ENCODER_SHARE = 0.1
# The first release wrote these into `unmodelled`.
_NOW_MODELLED = ("a mixture of experts", "an encoder", "a recurrent state")


class ModelMetadata(UserModel):
    """A model's shape, and the sizes of its tensors."""

    model_config = ConfigDict(extra="ignore")

    model_id: Line
    revision: Line | None = None
    model_type: Line | None = None
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    vocab_size: Count
    tie_word_embeddings: Flag
    max_position_embeddings: Count | None = None
    floating_checkpoint_elements: Elements
    floating_checkpoint_bytes: Elements | None = None
    largest_transformer_layer_elements: Elements
    largest_weight_tensor_elements: Elements | None = None
    non_transformer_layer_elements: Elements
    all_linear_layer_adapter_elements: Elements
    layer_buffer_elements: Annotated[Integer, Field(ge=0)] = 0
    lora_rank: Count = METADATA_LORA_RANK
    tensor_count: Count | None = None
    config_sha256: Line | None = None
    shard_header_sha256: dict[Line, Line] = Field(default_factory=dict)
    unmodelled: list[Line] = Field(default_factory=list)
    """What the model has that the memory model does not cover."""

    # Files of the first release lack the keys below, so each has a fallback in a property.
    encoder_checkpoint_elements: Size | None = None
    """The part of non_transformer_layer_elements that is in vision and audio towers."""
    num_experts: Size | None = None
    experts_per_token: Count | None = None
    active_intermediate_size: Count | None = None
    """The widths of the experts that one token visits, shared ones included."""
    linear_attention_layers: Size = 0
    linear_attention_state_elements: Size = 0
    """The size of linear attention's state in one layer, for one sequence."""
    latent_kv_size: Count | None = None
    """What latent attention caches for a token in one layer, in place of keys and values."""
    capped_logits: Flag = False
    """The logits pass through a tanh, as Gemma 2's do."""
    adapter_elements_by_module: dict[Line, Size] = Field(default_factory=dict)
    assumed: list[Line] = Field(default_factory=list)
    """What had to be guessed, because there was only a config to read."""

    @model_validator(mode="after")
    def _parts_fit_in_the_whole(self) -> "ModelMetadata":
        if self.layer_elements <= 0:
            raise ValueError("has no more elements in all than outside its layers")
        if self.root_elements <= 0:
            raise ValueError("has no more elements outside its layers than in its encoder")
        if self.linear_attention_layers > self.num_hidden_layers:
            raise ValueError("has more linear_attention_layers than num_hidden_layers")
        return self

    @property
    def embedding_elements(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def layer_elements(self) -> int:
        """The parameters of all the language model's layers together."""
        return self._stored_layer_elements - self._encoder_among_layers

    @property
    def root_elements(self) -> int:
        """Embeddings, head and final norm as loaded."""
        return self._loaded_outside_layers - self._encoder_outside_layers

    @property
    def encoder_elements(self) -> int:
        """Vision and audio towers, with their projections into the language model."""
        return self._encoder_outside_layers + self._encoder_among_layers

    @property
    def parameter_count(self) -> int:
        return self.layer_elements + self.root_elements + self.encoder_elements

    @property
    def _stored_layer_elements(self) -> int:
        others = self.non_transformer_layer_elements + self.layer_buffer_elements
        return self.floating_checkpoint_elements - others

    @property
    def _loaded_outside_layers(self) -> int:
        """The parameters outside the layers. A tied head counts once, even if stored twice."""
        stored, head = self.non_transformer_layer_elements, self.embedding_elements
        beside_two_heads = stored - (self.encoder_checkpoint_elements or 0) - 2 * head
        twice = self.tie_word_embeddings and 0 <= beside_two_heads < _ENCODER_SHARE * head
        return stored - head if twice else stored

    @property
    def _encoder_outside_layers(self) -> int:
        if self.encoder_checkpoint_elements is not None:
            return self.encoder_checkpoint_elements
        root = (1 if self.tie_word_embeddings else 2) * self.embedding_elements + self.hidden_size
        rest = self._loaded_outside_layers - root
        return rest if rest >= _ENCODER_SHARE * self.embedding_elements else 0

    @property
    def _encoder_among_layers(self) -> int:
        """The encoder's parameters that a file of the first release counted as layers."""
        if self.encoder_checkpoint_elements is not None or "an encoder" not in self.unmodelled:
            return 0
        most = self.num_hidden_layers * self.largest_transformer_layer_elements
        return max(0, self._stored_layer_elements - most)

    @property
    def has_experts(self) -> bool:
        if self.num_experts is not None:
            return self.num_experts > 1
        dense_layer = sum(outputs * inputs for outputs, inputs in self.linear_shapes(fused=False))
        too_large = self.largest_transformer_layer_elements > 2 * dense_layer
        return too_large or "a mixture of experts" in self.unmodelled

    @property
    def token_mlp_width(self) -> int:
        """The MLP width that one token passes through in a layer."""
        if self.active_intermediate_size or not self.has_experts:
            return self.active_intermediate_size or self.intermediate_size
        # Either intermediate_size is the width of a dense layer that does the same work, or it is
        # one expert's, and a token then visits at least two.
        all_experts = self.largest_transformer_layer_elements // (3 * self.hidden_size)
        fewest = 2 if all_experts < 12 * self.intermediate_size else 1
        return max(fewest * self.intermediate_size, min(all_experts // 32, 3 * self.hidden_size))

    def kv_elements_per_token(self, tp: int = 1) -> float:
        """The KV cache of one token on each of `tp` GPUs. vLLM splits no head or latent vector."""
        heads = max(1, self.num_key_value_heads / tp)
        layers = self.num_hidden_layers - self.linear_attention_layers
        return layers * (self.latent_kv_size or 2 * heads * self.head_dim)

    @property
    def state_elements_per_sequence(self) -> int:
        """What linear attention keeps in place of a cache, over all the GPUs of one engine."""
        return self.linear_attention_layers * self.linear_attention_state_elements

    def adapter_elements(self, rank: int, target_modules: Iterable[str] = (ALL_LINEAR,)) -> float:
        """Count LoRA's parameters. A target that may be a pattern counts as every linear module."""
        elements = self.all_linear_layer_adapter_elements
        names = {target.rpartition(".")[2] for target in target_modules}
        if not (by_module := self.adapter_elements_by_module):
            shapes = named_linear_shapes(vars(self), self.has_fused_projections)
            by_module = {name: sum(shape) for name, shape in shapes.items()}
        if names & by_module.keys() and all(name.isidentifier() for name in names):
            chosen = sum(by_module.get(name, 0) for name in names)
            return elements * chosen / max(1, sum(by_module.values())) * rank / self.lora_rank
        return elements * rank / self.lora_rank

    @property
    def refusals(self) -> list[str]:
        """Why nothing can be predicted. Each completes "The model has ..."."""
        return [feature for feature in self.unmodelled if feature not in _NOW_MODELLED]

    @property
    def approximate(self) -> list[str]:
        """Why a prediction is less sure than for a dense text model, in the same form."""
        features = {
            "a mixture of experts": self.has_experts,
            "a vision or audio encoder": self.encoder_elements,
            "linear attention": self.linear_attention_layers,
            "latent attention": self.latent_kv_size,
            "a recurrent state": "a recurrent state" in self.unmodelled,
        }
        return [feature for feature, present in features.items() if present] + self.assumed

    def linear_shapes(self, fused: bool) -> list[tuple[int, int]]:
        return list(named_linear_shapes(vars(self), fused).values())

    @property
    def has_fused_projections(self) -> bool:
        """Whether q, k and v are one matrix. They then share an adapter, which its size shows."""
        per_rank = self.num_hidden_layers * sum(map(sum, self.linear_shapes(fused=True)))
        return per_rank * self.lora_rank == self.all_linear_layer_adapter_elements


def named_linear_shapes(sizes: Mapping[str, int], fused: bool) -> dict[str, tuple[int, int]]:
    """(outputs, inputs) of a gated decoder layer's projections, in the order of its modules."""
    hidden, intermediate = sizes["hidden_size"], sizes["intermediate_size"]
    query = sizes["num_attention_heads"] * sizes["head_dim"]
    key_value = sizes["num_key_value_heads"] * sizes["head_dim"]
    if fused:
        return {
            "o_proj": (hidden, query),
            "qkv_proj": (query + 2 * key_value, hidden),
            "gate_up_proj": (2 * intermediate, hidden),
            "down_proj": (hidden, intermediate),
        }
    return {
        "q_proj": (query, hidden),
        **dict.fromkeys(("k_proj", "v_proj"), (key_value, hidden)),
        "o_proj": (hidden, query),
        **dict.fromkeys(("gate_proj", "up_proj"), (intermediate, hidden)),
        "down_proj": (hidden, intermediate),
    }


def read_metadata(path: Path) -> dict[str, ModelMetadata]:
    """Read a file that maps model ids to metadata, or holds what `rlvram model --json` prints."""
    document = read_document(path)
    if not any(isinstance(each, dict) and "hidden_size" in each for each in document.values()):
        single = validate(ModelMetadata, document, str(path))
        return {single.model_id: single}

    def model(name: str) -> tuple[str, ModelMetadata]:
        entry = document[name]
        named = {"model_id": name} | entry if isinstance(entry, dict) else entry
        return name, validate(ModelMetadata, named, f"{path}, {name}")

    return dict(map_or_refuse(model, document))


@cache
def known_models() -> dict[str, ModelMetadata]:
    """The measured models, which need no network."""
    return read_metadata(Path(__file__).parents[1] / "data/model_metadata.json")
