"""What the actor holds while its weights go to the rollout engine, and afterwards, in MiB."""

from collections.abc import Sequence
from typing import NamedTuple

from .case import MIB, Case, Outlook
from .engine import EngineVolumes
from .fsdp import RoleVolumes
from .roles import BF16, FsdpModel

_BEFORE_0_4 = ("offload_last", "offload_after_rollout")


class Unfreed(NamedTuple):
    """What the actor holds beside the whole engine, beyond what its offload settings promise."""

    start: float = 0
    rollout: float = 0
    wake: float = 0


def transfer_mib(
    case: Case, role: FsdpModel, actor: RoleVolumes, engine: EngineVolumes, outlook: Outlook
) -> float:
    """The most that the actor adds to the engine's weights during a sync."""
    order, is_sglang = case.release.sync_order, case.stack.engine == "sglang"
    copies = _copies_mib(case, role)
    collecting = actor.loaded + _collecting_mib(case, role, actor, outlook)
    if order != "wake_first" and not (is_sglang and order == "collect_first"):
        # The engine wakes only afterwards, so the room for its weights is still free.
        collecting -= 0 if engine.keeps_weights else engine.weights
        collecting -= engine.cache_at_sync - engine.kept_cache

    stays = order not in ("wake_first", "offload_first") or not actor.parameter_offload
    if case.row.strategy == "fsdp2":  # its state dict is the loaded shard itself
        stays = stays or bool(role.adapter_elements) or case.release.stages_fsdp2_for_sync
    is_merged = role.adapter_elements and case.stack.merge_adapters
    held = actor.loaded if stays or is_merged else _stranded_mib(case, role, actor, outlook)
    if not _sends_adapters(case, role) and copies:
        held += copies - actor.holes
    return max(collecting, held + _in_flight_mib(case, role, engine, outlook))


def unfreed_mib(case: Case, role: FsdpModel, actor: RoleVolumes, outlook: Outlook) -> Unfreed:
    release, stranded = case.release, _stranded_mib(case, role, actor, outlook)
    offloaded = actor.shard if actor.parameter_offload else 0
    rollout = offloaded if release.sync_order == "offload_after_rollout" else stranded
    late = 0.0
    if outlook == Outlook.HIGH:
        shares_process = release.vllm_shares_process and case.stack.engine != "sglang"
        # One rank wakes the cache of its whole group, maybe before the others have cleaned up.
        races = case.row.rollout_tp_size > 1 and not release.waits_for_peers_to_wake
        # A public run of this kind failed as vLLM woke, and only the copies are large enough.
        summons_all = role.adapter_elements and not case.row.layered_summon
        if summons_all if shares_process else races:
            late = max(0, _copies_mib(case, role) - actor.holes)
    return Unfreed(
        start=offloaded if release.sync_order in _BEFORE_0_4 else stranded,
        rollout=rollout,
        wake=rollout + late,
    )


def trainer_at_start_mib(
    case: Case, role: FsdpModel, models: Sequence[RoleVolumes], outlook: Outlook
) -> float:
    """What the engine finds on the GPU as it sizes its cache. The actor comes first in `models`."""
    resident = [each for each in models if not each.parameter_offload]
    holes = 0 if outlook == Outlook.HIGH else sum(each.holes for each in resident)
    unfreed = unfreed_mib(case, role, models[0], Outlook.EXPECTED).start
    return sum(each.shard for each in resident) + holes + unfreed


def _stranded_mib(case: Case, role: FsdpModel, actor: RoleVolumes, outlook: Outlook) -> float:
    """Without sharding, FSDP1's modules keep views of the parameters, so offload frees nothing."""
    is_unsharded = case.row.strategy == "fsdp" and role.shard_count == 1
    # use_orig_params renews the views, so the floor does not count on them.
    return actor.shard if is_unsharded and actor.parameter_offload and outlook != Outlook.LOW else 0


def _sends_adapters(case: Case, role: FsdpModel) -> bool:
    has_no_lora_sync = case.stack.engine == "sglang" and case.release.sync_order == "collect_first"
    return bool(role.adapter_elements) and not case.stack.merge_adapters and not has_no_lora_sync


def _sends_base(case: Case, outlook: Outlook) -> bool:
    """Whether the frozen weights of a LoRA model are ever sent too."""
    if "dummy" in case.stack.load_format:
        return True
    # verl 0.6 and 0.7 let a sleeping vLLM drop them, if its version and platform allow that.
    drops = case.release.sync_order == "offload_first" and case.stack.engine == "vllm"
    return drops and case.row.free_cache_engine and outlook != Outlook.LOW


def _copies_mib(case: Case, role: FsdpModel) -> float:
    """FSDP1's state dict copies every shard, or with load_format=hf the whole model."""
    if case.row.strategy == "fsdp2":
        return 0
    order = case.release.sync_order
    reads_format = order in _BEFORE_0_4 or (order, case.stack.engine) == ("collect_first", "sglang")
    shards = 1 if reads_format and "hf" in case.stack.load_format else role.shard_count
    elements = role.elements - (role.root_elements if _sends_adapters(case, role) else 0)
    return elements * role.element_bytes / shards / MIB


def _collecting_mib(case: Case, role: FsdpModel, actor: RoleVolumes, outlook: Outlook) -> float:
    """What collecting the weights adds to the loaded shard."""
    element, is_sharded = role.element_bytes / MIB, role.shard_count > 1
    gathering = element if is_sharded else 0  # an unsharded model has nothing to gather
    root = role.root_elements * gathering
    layer = role.model.largest_transformer_layer_elements * gathering
    if case.row.strategy == "fsdp2":
        return layer if role.adapter_elements else 0

    copies = _copies_mib(case, role)
    # The copies reuse the blocks of units that were gathered before, and holes if there are any.
    new_copies = copies - actor.holes
    if role.adapter_elements and case.stack.merge_adapters:
        return role.elements * gathering
    if not _sends_adapters(case, role):
        # At worst the root unit is gathered while its largest tensor is cloned to be cut.
        cloned = _largest_tensor(role) * gathering if outlook == Outlook.HIGH else 0
        return new_copies + max(root, layer) + cloned
    if case.row.layered_summon:
        return root + layer if case.release.summons_only_layers else max(new_copies, root + layer)
    # The base weights go to the host and come back as a second copy, beside the summoned one.
    second = role.elements * element if _sends_base(case, outlook) else copies
    return role.elements * gathering + second - (0 if outlook == Outlook.HIGH else actor.holes)


def _in_flight_mib(case: Case, role: FsdpModel, engine: EngineVolumes, outlook: Outlook) -> float:
    """The weights that are on their way. They go as whole tensors, alone or in buckets."""
    if _sends_adapters(case, role):
        return engine.bucket
    element = role.element_bytes / MIB
    tensor, whole = _largest_tensor(role) * element, role.elements * element
    gathered = tensor if role.shard_count > 1 else 0
    if outlook == Outlook.LOW:
        return engine.bucket + gathered
    bucket = min(case.stack.bucket_mib, whole)
    if case.stack.engine == "sglang":  # a list of clones, and at worst the one before it
        return gathered + max(bucket, tensor) + (bucket if outlook == Outlook.HIGH else 0)
    if not engine.bucket:  # at worst the tensor before it has not been freed
        return gathered * (2 if outlook == Outlook.HIGH else 1)
    # verl 0.7.1's server clones each bucket. Later releases may cast each tensor.
    is_cloned = case.release.sync_order == "offload_first"
    return engine.bucket + gathered + (bucket if is_cloned else _largest_tensor(role) * BF16 / MIB)


def _largest_tensor(role: FsdpModel) -> int:
    return role.model.largest_weight_tensor_elements or role.model.embedding_elements
