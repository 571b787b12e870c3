"""The sizes of a model, in the keys of data/model_metadata.json."""

from collections.abc import Mapping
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

    @model_validator(mode="after")
    def _has_layers(self) -> "ModelMetadata":
        if self.layer_elements <= 0:
            raise ValueError("has no more elements in all than outside its layers")
        return self

    @property
    def embedding_elements(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def layer_elements(self) -> int:
        """The parameters of all transformer layers together."""
        others = self.non_transformer_layer_elements + self.layer_buffer_elements
        return self.floating_checkpoint_elements - others

    @property
    def root_elements(self) -> int:
        """Embeddings, head and final norm as loaded. Some checkpoints store a tied head twice."""
        stored = self.non_transformer_layer_elements
        twice = self.tie_word_embeddings and stored >= 2 * self.embedding_elements
        return stored - twice * self.embedding_elements

    @property
    def parameter_count(self) -> int:
        return self.layer_elements + self.root_elements

    def adapter_elements(self, rank: int) -> float:
        return self.all_linear_layer_adapter_elements * rank / self.lora_rank

    def linear_shapes(self, fused: bool) -> list[tuple[int, int]]:
        return linear_shapes(vars(self), fused)

    @property
    def has_fused_projections(self) -> bool:
        """Fused projections share an adapter, which shows in the adapter count."""
        per_rank = self.num_hidden_layers * sum(map(sum, self.linear_shapes(fused=True)))
        return per_rank * self.lora_rank == self.all_linear_layer_adapter_elements


def linear_shapes(sizes: Mapping[str, int], fused: bool) -> list[tuple[int, int]]:
    """(outputs, inputs) of a gated decoder layer's projections, in the order of its modules."""
    hidden, intermediate = sizes["hidden_size"], sizes["intermediate_size"]
    query = sizes["num_attention_heads"] * sizes["head_dim"]
    key_value = sizes["num_key_value_heads"] * sizes["head_dim"]
    output, down = (hidden, query), (hidden, intermediate)
    if fused:
        return [output, (query + 2 * key_value, hidden), (2 * intermediate, hidden), down]
    key, gate = (key_value, hidden), (intermediate, hidden)
    return [(query, hidden), key, key, output, gate, gate, down]


def read_metadata(path: Path) -> dict[str, ModelMetadata]:
    """A mapping from model ids to their metadata, or one model as `rlvram model` prints it."""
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
