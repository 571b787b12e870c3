"""What PyTorch's caching allocator reserves for a pass, in MiB. Nothing here is calibrated.

A freed block stays in the pool of the CUDA stream that allocated it, and no other stream can use
it. FSDP casts, gathers and reduces on streams of its own, and each model has its own set of them.
So a GPU holds the sum of each pool's peak, which is more than the peak of their sum.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .activations import update_activations
from .case import MIB, Case
from .fsdp_units import Units
from .load_holes import room_in_holes_mib
from .roles import BF16, FP32, FsdpModel

# By name, the state, units and activations at each point of a pass, as in fsdp.Instant.
_Instants = Mapping[str, tuple[float, float, float]]

_LARGEST_SMALL_BYTES = 2**20  # the allocator keeps blocks up to this size in pools of their own
_IN_A_LAYER = ("mlp", "mlp_inputs")
_WITHOUT_PREFETCH = ("logits", "head_reduced", "layer_reduced", "embedding")
# Under FSDP1. At its end, a layer has its tensors' gradients and their flat copy.
_LAYER_GRADIENTS = {"mlp": 0.25, "mlp_inputs": 1, "layer_reduced": 2}


class Pools(NamedTuple):
    """The allocator's pools after one kind of pass, beyond the shard and Adam's moments."""

    own: float = 0  # those of the model's own streams, and those for small tensors
    compute: float = 0  # that of the stream that computes, which all models share
    idle: float = 0  # how much of the two is free when most is allocated
    fits_holes: float = 0  # how much less `compute` needs where loading has left holes


class Update(NamedTuple):
    """What an update's pools depend on, beside the points of its pass."""

    tokens: float  # of the largest micro batch
    gradient_bytes: float  # the reduced shards
    waiting_bytes: float  # the whole gradients that wait for the last micro batch


def forward_pools(role: FsdpModel, units: Units, instants: _Instants) -> Pools:
    own = _gathering_bytes(role, units, layers=2) / MIB
    compute = max(
        active + _computed_in_forward(units, name, held * MIB, own * MIB) / MIB
        for name, (_, held, active) in instants.items()
    )
    return Pools(own, compute, _idle(own + compute, instants))


def update_pools(
    case: Case, role: FsdpModel, units: Units, instants: _Instants, update: Update
) -> Pools:
    # With weights to train, the next layer is fetched before the last but one is free again.
    gathering = _gathering_bytes(role, units, layers=3 if units.trained else 2)
    own = (gathering + update.gradient_bytes + _reducing_bytes(units)) / MIB

    # Adam allocates a temporary copy. In a run's only step, its moments find free blocks too.
    # A whole model gets no credit for that, or a second step could fail where the first fits.
    is_only_step = role.adapter_elements and case.row.total_training_steps == 1
    moments = 2 * update.gradient_bytes / MIB if is_only_step else 0
    adam, waiting = update.gradient_bytes / MIB + moments, update.waiting_bytes / MIB
    small_adam = adam * _small_share(role, role.element_bytes / role.shard_count)
    small_waiting = waiting and waiting * _small_share(role, BF16 if units.is_fsdp1 else FP32)
    own += max(small_adam, small_waiting) - moments

    computing = {
        name: waiting - small_waiting + active + _computed_in_update(units, name, held * MIB) / MIB
        for name, (_, held, active) in instants.items()
    }
    computing["optimizer"] = adam - small_adam
    compute = max(computing.values())
    beside = _beside_holes(role, instants, computing, update.tokens) if units.is_fsdp1 else compute
    return Pools(own, compute, _idle(own + compute, instants), fits_holes=compute - beside)


def _idle(reserved: float, instants: _Instants) -> float:
    return max(0, reserved - max(map(sum, instants.values())))


def _gathering_bytes(role: FsdpModel, units: Units, layers: int) -> float:
    """The pools of the streams that cast a unit's shard and gather it."""
    if not units.is_fsdp1:  # only its buffers; the layers' two lie in the way of the root's
        return _root_buffer_bytes(units) + 2 * units.ahead(units.layer)
    # The GPU still works on a freed unit when the next one is allocated.
    count = units.layer_count if units.stays_gathered else min(layers, units.layer_count)
    cast = units.gathering(units.root) + units.gathering(units.layer)
    if role.stays_on_host:  # the shard comes to the GPU before it is cast
        cast += role.element_bytes * max(units.root, units.layer) / units.shard_count
    return units.gathered(units.root) + count * units.gathered(units.layer) + cast


def _root_buffer_bytes(units: Units) -> float:
    return units.gathering(units.embedding if units.has_split_root else units.root)


def _reducing_bytes(units: Units) -> float:
    """FSDP1 casts a unit's gradient to fp32 on the stream that reduces it, and may pad a copy."""
    if not (units.trained and units.is_fsdp1) or units.shard_count == 1:
        return 0
    # The reduced shards lie behind a layer's copy, so the root's cannot take its place.
    sizes = units.root, units.layer
    return FP32 * sum(size * (2 if size % units.shard_count else 1) for size in sizes)


def _computed_in_forward(units: Units, name: str, held: float, gathering: float) -> float:
    """Of the bytes that FSDP `held` at that point, those of the stream that computes."""
    if units.is_fsdp1:
        return BF16 * units.merged_experts if name == "mlp" else 0
    if name == "between_layers":  # its peak is in an all-gather
        return max(0, held - gathering)
    last = units.head if units.has_split_root and name != "mlp" else 0
    return max(0, held - units.ahead(last or units.layer))


def _computed_in_update(units: Units, name: str, held: float) -> float:
    """The same in an update. Under FSDP1, they are the gradients before they are cast."""
    if not units.is_fsdp1 and name == "head" and not units.trained:  # its peak is in an all-gather
        return max(0, held - _root_buffer_bytes(units))
    if not units.is_fsdp1:
        return held if name in _WITHOUT_PREFETCH else max(0, held - units.ahead(units.layer))
    head = units.gradient(units.head)
    if name == "embedding":
        return head + units.gradient(units.embedding) + units.gradient(units.root)
    merged = BF16 * units.merged_experts
    if units.checkpointing:
        merged *= name in _IN_A_LAYER
    else:
        merged *= units.layer_count
    if name in ("logits", "scaling"):
        return merged
    return merged + head + _LAYER_GRADIENTS.get(name, 0) * units.gradient(units.layer)


def _small_share(role: FsdpModel, element_bytes: float) -> float:
    """The share of the adapters that is in small tensors, which cannot use activations' blocks."""
    if not role.adapter_elements:
        return 0
    model = role.model
    sides = [side for shape in model.linear_shapes(model.has_fused_projections) for side in shape]
    rank = round(role.adapter_elements / model.num_hidden_layers / sum(sides))
    return sum(x for x in sides if x * rank * element_bytes <= _LARGEST_SMALL_BYTES) / sum(sides)


def _beside_holes(
    role: FsdpModel, instants: _Instants, computing: Mapping[str, float], tokens: float
) -> float:
    """The computing stream's peak, once the layers' activations have filled the loading's holes.

    The logits and the gradients of whole units are too large for them.
    """
    hidden_state = BF16 * role.model.hidden_size * tokens
    room = room_in_holes_mib(role.model, role.shard_count, role.element_bytes, hidden_state)
    if not room:
        return max(computing.values())
    kept = update_activations(role.model, role.options, tokens).between_layers / MIB
    return max(
        computing[name] - min(room, active, active if name in _IN_A_LAYER else kept)
        for name, (_, _, active) in instants.items()
    )
