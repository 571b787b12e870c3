"""What one of a run's models holds on one GPU under FSDP, in MiB. Nothing here is calibrated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .activations import inference_bytes, training_bytes
from .case import MIB, Case
from .lengths import Lengths, micro_batches
from .load_holes import load_holes_mib
from .roles import BF16, FP32, FsdpModel


class Instant(NamedTuple):
    """The tensors that are live at one point of a pass, beyond the shard and Adam's moments."""

    state: float = 0  # what follows from the parameter count: gradients, and Adam's temporary copy
    units: float = 0  # FSDP's gathered parameters, whole gradients and communication buffers
    activations: float = 0  # what grows with the tokens of the micro batch


@dataclass(frozen=True)
class RoleVolumes:
    """The allocations of one model. They are all 0 for a model that the run does not have."""

    shard: float = 0
    load_holes: float = 0  # reserved but unused memory that loading leaves around the shard
    loading: float = 0  # the largest unit, whole, and its flat copy
    optimizer: float = 0
    gathered: float = 0  # the units that a pass holds unsharded
    # The points at which each kind of pass can peak, by name.
    forward: Mapping[str, Instant] = field(default_factory=dict)  # with no gradients
    update: Mapping[str, Instant] = field(default_factory=dict)
    left_gathered: float = 0  # a frozen model's root unit, which nothing reshards after a pass
    parameter_offload: bool = False
    optimizer_offload: bool = False

    @property
    def holes(self) -> float:
        """Offloading the shard also frees the holes around it."""
        return 0 if self.parameter_offload else self.load_holes

    @property
    def loaded(self) -> float:
        return self.shard + self.holes

    @property
    def added_optimizer(self) -> float:
        """The part of the optimizer's state that does not fit into the holes."""
        return max(0, self.optimizer - self.holes)

    def resting(self, updated: bool) -> float:
        """What stays while another model works. The optimizer has state only once `updated`."""
        optimizer = self.added_optimizer if updated and not self.optimizer_offload else 0
        return (0 if self.parameter_offload else self.loaded) + optimizer + self.left_gathered


def role_volumes(case: Case, role: FsdpModel | None, lengths: Lengths, defers: bool) -> RoleVolumes:
    """Size one model's allocations. If verl `defers`, it reduces gradients only once an update."""
    if role is None:
        return RoleVolumes()
    model, is_fsdp1 = role.model, case.row.strategy == "fsdp"
    root, layer = role.root_elements, model.largest_transformer_layer_elements
    on_gpu = 0 if role.stays_on_host else role.element_bytes / role.shard_count / MIB
    keeps_units = role.training and not case.stack.reshard_after_forward
    gathered = role.elements if keeps_units else root + 2 * layer
    if not is_fsdp1 and model.tie_word_embeddings:  # FSDP2 copies the root out of its all-gather
        gathered += root
    tokens, _ = micro_batches(case.row, lengths, role.inference)
    is_actor = role.training is not None and not role.options.value_head

    training = gradients = 0.0
    if role.training:
        update_tokens, count = micro_batches(case.row, lengths, role.training)
        training = training_bytes(model, role.options, update_tokens) / MIB
        gradients = role.trained_elements * on_gpu
        if not role.adapter_elements:  # a unit's gradient is cast to fp32 to be reduced
            gradients += max(root, layer) * (BF16 + FP32) / MIB
        if defers and count > 1:
            gradients += role.trained_elements * (BF16 if is_fsdp1 else FP32) / MIB

    holes = 0.0
    if is_fsdp1 and on_gpu:  # the adapters' small shards go into the holes
        holes = load_holes_mib(model, role.shard_count, role.element_bytes)
        holes = max(0, holes - role.adapter_elements * on_gpu)
    units = gathered * BF16 / MIB
    inference = inference_bytes(model, role.options, tokens, with_entropy=is_actor) / MIB
    update = {
        "backward": Instant(gradients, units, training),
        "optimizer": Instant(gradients + role.trained_elements * on_gpu, units),
    }
    return RoleVolumes(
        shard=role.elements * on_gpu,
        load_holes=holes,
        loading=2 * max(root, layer) * role.element_bytes / MIB,
        optimizer=2 * role.trained_elements * on_gpu,
        gathered=units,
        forward={"pass": Instant(0, units, inference)},
        update=update if role.training else {},
        left_gathered=0 if role.training else root * BF16 / MIB,
        parameter_offload=role.parameter_offload,
        optimizer_offload=role.optimizer_offload,
    )
