"""What one of a run's models holds on one GPU under FSDP, in MiB. Nothing here is calibrated."""

from dataclasses import dataclass

from .activations import inference_bytes, training_bytes
from .case import MIB, Case
from .lengths import Lengths, micro_batches
from .load_holes import load_holes_mib
from .roles import BF16, FP32, FsdpModel


@dataclass(frozen=True)
class RoleVolumes:
    """The allocations of one model. They are all 0 for a model that the run does not have."""

    shard: float = 0
    load_holes: float = 0  # reserved but unused memory that loading leaves around the shard
    loading: float = 0  # the largest unit, whole, and its flat copy
    optimizer: float = 0
    gradients: float = 0  # the sharded ones, and the whole ones that wait to be reduced
    optimizer_step: float = 0  # Adam's temporary copy of its second moments
    gathered: float = 0  # the units that a pass holds unsharded
    inference: float = 0  # the activations of a pass without gradients
    training: float = 0  # the activations of an update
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
    return RoleVolumes(
        shard=role.elements * on_gpu,
        load_holes=holes,
        loading=2 * max(root, layer) * role.element_bytes / MIB,
        optimizer=2 * role.trained_elements * on_gpu,
        gradients=gradients,
        optimizer_step=role.trained_elements * on_gpu,
        gathered=gathered * BF16 / MIB,
        inference=inference_bytes(model, role.options, tokens, with_entropy=is_actor) / MIB,
        training=training,
        left_gathered=0 if role.training else root * BF16 / MIB,
        parameter_offload=role.parameter_offload,
        optimizer_offload=role.optimizer_offload,
    )


def transfer_mib(case: Case, role: FsdpModel, actor: RoleVolumes) -> float:
    """The most that the actor holds while its weights are collected and sent to the engine."""
    row, stack, model = case.row, case.stack, role.model
    element = role.element_bytes / MIB
    root, layer = role.root_elements * element, model.largest_transformer_layer_elements * element
    whole, resting = role.elements * element, 0 if actor.parameter_offload else actor.loaded
    sends_adapters = role.adapter_elements and not stack.merge_adapters
    # Weights go one whole tensor at a time, which is cast and copied into a bucket.
    tensor = model.largest_weight_tensor_elements or model.embedding_elements
    sending = stack.bucket_mib + (0 if sends_adapters else tensor * (element + BF16 / MIB))
    if row.strategy == "fsdp2":  # its state dict copies nothing
        staged = actor.loaded if role.adapter_elements else resting
        return staged + sending + (layer if role.adapter_elements else 0)

    # FSDP1's state dict copies every shard. The copies reuse the blocks of units that were
    # gathered before, and holes if there are any.
    copies = (whole - root if sends_adapters else whole) / role.shard_count
    new_copies = copies - actor.holes
    if not role.adapter_elements:
        return max(actor.loaded + new_copies + max(root, layer), resting + new_copies + sending)
    if stack.merge_adapters:
        return actor.loaded + max(whole, new_copies + sending)
    collecting = max(new_copies, root + layer) if row.layered_summon else copies + whole
    if row.layered_summon and case.release.summons_only_layers:
        collecting = root + layer
    return max(actor.loaded + collecting, resting + sending)
