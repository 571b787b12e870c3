"""What the actor holds while its weights go to the rollout engine, in MiB."""

from .case import MIB, Case
from .fsdp import RoleVolumes
from .roles import BF16, FsdpModel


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
