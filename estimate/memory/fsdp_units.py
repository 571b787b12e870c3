"""FSDP's own buffers on one GPU, in bytes: gathered parameters, whole gradients and their copies.

FSDP gathers and reduces one unit at a time. verl makes a unit of each layer, and the rest is the
root. Under FSDP2, embeddings and a head that are not tied are units of their own.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .roles import BF16, FP32


@dataclass(frozen=True)
class Units:
    """How a model is cut up. Sizes are in elements, with the padding of their shards."""

    is_fsdp1: bool
    shard_count: int
    layer: float
    layer_padding: float  # the part of `layer` that has no gradient
    layer_count: int
    down_projection: float  # of a dense MLP; its gradient comes first, and the experts' later
    root: float  # all that is outside the layers
    embedding: float
    head: float  # 0 for a value head; a tied head is the embedding again
    tied: bool
    trained: bool  # False: the weights are frozen, as under LoRA
    stays_gathered: bool  # from the forward pass until the backward pass has used them
    is_cast: bool  # the shards are not bf16 tensors on the GPU already
    merged_experts: float  # what peft makes anew in each layer: the experts plus their adapters
    checkpointing: bool

    @property
    def has_split_root(self) -> bool:
        return not self.is_fsdp1 and not self.tied

    def gathered(self, elements: float) -> float:
        """On one GPU, FSDP1 works on the weights themselves unless it has to cast them."""
        is_in_place = self.is_fsdp1 and self.shard_count == 1 and not self.is_cast
        return 0 if is_in_place else BF16 * elements

    def gathering(self, elements: float) -> float:
        """The buffer beside a unit while it is gathered: FSDP2 copies the whole out of it."""
        if self.shard_count == 1:
            return 0 if self.is_fsdp1 or not self.is_cast else BF16 * min(elements, self.embedding)
        if self.is_fsdp1:
            return BF16 * elements / self.shard_count if self.is_cast else 0
        return BF16 * elements

    def ahead(self, elements: float) -> float:
        """A unit that is fetched while another works, or FSDP2's buffer that is freed as late."""
        return 0 if self.shard_count == 1 and not self.is_fsdp1 else self.gathered(elements)

    def gradient(self, elements: float) -> float:
        return BF16 * elements if self.trained else 0


class ForwardUnits(NamedTuple):
    """The bytes at the points of activations.ForwardActivations."""

    between_layers: float
    mlp: float
    head: float
    logits: float


class BackwardUnits(NamedTuple):
    """The bytes at the points of a backward pass. The top and bottom layers have their own."""

    logits: float
    scaling: float
    head: float
    head_reduced: float
    final_norm: float
    embedding: float
    head_gathered: float = 0  # still on the way forward; a trained head's reduction holds more


class LayerUnits(NamedTuple):
    """The bytes at the points of one layer's backward pass."""

    mlp: float
    mlp_inputs: float
    reduced: float


class Reduction(NamedTuple):
    """What one micro batch does with a unit's gradient."""

    happens: bool = True  # otherwise the whole gradient waits for a later micro batch
    of_waiting: bool = False  # the gradient was added to one that had waited


def forward_units(units: Units) -> ForwardUnits:
    layer, root = units.gathered(units.layer), units.gathered(units.root)
    others = layer * (units.layer_count - 1) if units.stays_gathered else 0
    merged = BF16 * units.merged_experts
    if units.is_fsdp1:  # it leaves the root gathered, except on one GPU
        layers = others + layer if units.stays_gathered else 0
        return ForwardUnits(
            between_layers=root + others + layer + units.gathering(units.layer),
            mlp=root + others + layer + merged,
            head=root + layers,
            logits=root + layers if units.shard_count > 1 else 0,
        )
    # FSDP2 frees the buffer of one all-gather only when it has copied the next one out.
    buffer, layers = units.ahead(units.layer), others + layer if units.stays_gathered else 0
    first = units.embedding if units.has_split_root else units.root
    held = root if units.tied else BF16 * units.embedding if units.stays_gathered else 0
    entering = held + units.ahead(first) + layer + buffer
    peaks = [entering, held + others + layer + 2 * buffer, BF16 * first + units.gathering(first)]
    at_head = held + layers + buffer
    if units.has_split_root and units.head:
        peaks.append(at_head + BF16 * units.head + units.gathering(units.head))
        at_head = held + layers + BF16 * units.head + units.ahead(units.head)
    return ForwardUnits(
        between_layers=max(peaks),
        mlp=held + others + layer + buffer + merged,
        head=at_head,
        logits=root + layers if units.stays_gathered else 0,
    )


def backward_units(units: Units, reduction: Reduction) -> BackwardUnits:
    layer, root = units.gathered(units.layer), units.gathered(units.root)
    layers = layer * units.layer_count if units.stays_gathered else units.ahead(units.layer)
    layers += _merged_below(units)
    head_gradient, embedding_gradient = units.gradient(units.head), units.gradient(units.embedding)
    logits = forward_units(units).logits + _merged_below(units)
    if units.has_split_root:
        others = layers + (BF16 * units.embedding if units.stays_gathered else 0)
        in_head = others + BF16 * units.head + head_gradient
        if not units.stays_gathered:
            in_head = max(in_head, BF16 * units.head + units.gathering(units.head))
        in_embedding = _unreduced(units, units.layer, reduction) + 2 * BF16 * units.embedding
        head_gathered = units.ahead(units.layer) + BF16 * units.head + units.gathering(units.head)
        return BackwardUnits(
            head_gathered=0 if units.trained else head_gathered,
            logits=logits,
            scaling=logits,
            head=in_head,
            head_reduced=others + _reducing(units, units.head, reduction, one_tensor=True),
            final_norm=others + _unreduced(units, units.head, reduction),
            embedding=max(in_embedding, _reducing(units, units.embedding, reduction, True)),
        )
    in_head = root + layers + head_gradient
    if not units.stays_gathered and not units.is_fsdp1:
        in_head = max(in_head, root + units.gathering(units.root))
    # Autograd adds a tied matrix's two gradients into a third. FSDP1 joins all into a flat one.
    in_embedding = root + head_gradient + embedding_gradient + units.gradient(units.root)
    in_embedding += _unreduced(units, units.layer, reduction)
    return BackwardUnits(
        logits=logits,
        scaling=root + layers,
        head=in_head,
        head_reduced=0,
        final_norm=root + layers + head_gradient,
        embedding=max(in_embedding, _reducing(units, units.root, reduction)),
    )


def layer_units(units: Units, reduction: Reduction, is_top: bool) -> LayerUnits:
    """The more of the two top layers, or of the two bottom ones, which hold nearly the same."""
    layer, gradient = units.gathered(units.layer), units.gradient(units.layer - units.layer_padding)
    previous = max(units.layer, units.head if is_top and units.has_split_root else 0)
    unreduced = _unreduced(units, previous, reduction)
    if units.has_split_root:
        beside = units.ahead(max(units.layer, 0 if is_top else units.embedding))
    else:
        beside = units.gathered(units.root) + units.gradient(units.head)
        # Under FSDP1 each adapter is a unit, so the next layer is fetched only after the last one.
        if units.trained or not units.is_fsdp1:
            beside += units.ahead(units.layer)
    if is_top and units.stays_gathered:
        beside += layer * max(0, units.layer_count - 2)
        beside += BF16 * units.embedding if units.has_split_root else 0
    if is_top:
        beside += _merged_below(units)
    working = beside + unreduced + layer
    merged = BF16 * units.merged_experts * 4 / 3  # with the gradient of one of three projections
    reducing = _reducing(units, units.layer, reduction) - units.gradient(units.layer_padding)
    joined = layer + 2 * gradient if units.is_fsdp1 else unreduced + layer + gradient
    gathering = unreduced + layer + units.gathering(units.layer)
    return LayerUnits(
        mlp=working + merged + units.gradient(units.down_projection),
        mlp_inputs=working + gradient + merged,
        reduced=max(beside + max(joined, reducing), gathering),
    )


def _merged_below(units: Units) -> float:
    """Without checkpointing, autograd keeps every layer's merged experts."""
    return 0 if units.checkpointing else BF16 * units.merged_experts * (units.layer_count - 1)


def _unreduced(units: Units, elements: float, reduction: Reduction) -> float:
    """FSDP2 keeps the fp32 input of one reduction until the next one begins."""
    is_kept = units.trained and reduction.happens and not units.is_fsdp1
    return FP32 * elements if is_kept else 0


def _reducing(
    units: Units, elements: float, reduction: Reduction, one_tensor: bool = False
) -> float:
    """A unit's gradient in bf16, its copy in fp32, and the shard that the reduction gives."""
    if not units.trained or not reduction.happens:
        return 0
    whole = 0 if reduction.of_waiting else BF16
    shard = (FP32 if units.is_cast else FP32 + BF16) / units.shard_count  # cast back for bf16
    if units.is_fsdp1 and units.shard_count == 1:  # the copy is the result
        return whole * elements
    if units.is_fsdp1:
        padded_copy = FP32 if elements % units.shard_count else 0
        return (whole + FP32 + padded_copy + shard) * elements
    # FSDP2 frees the gradients before it reduces their copy, except the last tensor's.
    if one_tensor and units.shard_count > 1:
        return (whole + FP32 + shard) * elements
    return (FP32 + max(whole, shard)) * elements
