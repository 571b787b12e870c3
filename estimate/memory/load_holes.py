"""The holes that loading an untied model leaves in PyTorch's caching allocator.

verl loads such a model on rank 0 alone. Every other rank, for each FSDP unit, empties its cache,
receives the weights in broadcast buckets, frees the buckets and then clones its shard. The
allocator cuts the shard from a freed bucket, and cannot return the rest of that segment until the
shard leaves the GPU. This module replays those allocations.
"""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from ..metadata.model_metadata import ModelMetadata

_BROADCAST_BUCKET_BYTES = 250 * 2**20  # FSDP's PARAM_BROADCAST_BUCKET_SIZE
_BUCKETS_IN_FLIGHT = 2  # c10d's broadcast_coalesced


@dataclass
class _Segment:
    free_bytes: float
    holds_shard: bool = False


class _CachingAllocator:
    """Best fit among cached segments, else a new segment of the exact size."""

    def __init__(self) -> None:
        self.segments: list[_Segment] = []

    def allocate(self, size: float) -> _Segment:
        fitting = [segment for segment in self.segments if segment.free_bytes >= size]
        if not fitting:
            fitting.append(_Segment(size))
            self.segments += fitting
        best = min(fitting, key=lambda segment: segment.free_bytes)
        best.free_bytes -= size
        return best

    def load_unit(self, tensor_bytes: list[int], gpu_count: int) -> None:
        held = [(self.allocate(size), size) for size in tensor_bytes]
        in_flight: deque[tuple[_Segment, int]] = deque()
        buckets: list[list[int]] = [[]]
        for size in tensor_bytes:
            if sum(buckets[-1]) >= _BROADCAST_BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(size)
        for bucket in buckets:
            if len(in_flight) == _BUCKETS_IN_FLIGHT:
                _free(in_flight.popleft())
            copied = sum(bucket) if len(bucket) > 1 else 0  # a lone tensor is sent in place
            in_flight.append((self.allocate(copied), copied))
        _free(*in_flight)
        flat = sum(tensor_bytes)
        held.append((self.allocate(flat), flat))
        self.allocate(flat / gpu_count).holds_shard = True
        _free(*held)
        self.segments = [segment for segment in self.segments if segment.holds_shard]


def _free(*blocks: tuple[_Segment, int]) -> None:
    for segment, size in blocks:
        segment.free_bytes += size


def load_holes_mib(model: ModelMetadata, gpu_count: int, element_bytes: int) -> float:
    """Reserved but unused memory beside a resident shard, on the ranks that receive the model."""
    return room_in_holes_mib(model, gpu_count, element_bytes, tensor_bytes=0)


def room_in_holes_mib(
    model: ModelMetadata, gpu_count: int, element_bytes: int, tensor_bytes: float
) -> float:
    """How much of the holes tensors of one size fill. Half a tensor of each hole stays empty."""
    if model.tie_word_embeddings or gpu_count == 1:
        return 0.0
    norm = model.hidden_size
    layer = [rows * columns for rows, columns in model.linear_shapes(model.has_fused_projections)]
    root = (model.embedding_elements, norm, model.embedding_elements)
    holes = _replay((*layer, norm, norm), model.num_hidden_layers, root, gpu_count, element_bytes)
    return sum(count * max(0, size - tensor_bytes / 2) for size, count in holes.items()) / 2**20


@lru_cache(maxsize=256)
def _replay(
    layer: tuple[int, ...], layers: int, root: tuple[int, ...], gpu_count: int, element_bytes: int
) -> Mapping[float, int]:
    """The number of holes of each size in bytes."""
    allocator = _CachingAllocator()
    for unit in (*[layer] * layers, root):
        allocator.load_unit([elements * element_bytes for elements in unit], gpu_count)
    return Counter(segment.free_bytes for segment in allocator.segments)
