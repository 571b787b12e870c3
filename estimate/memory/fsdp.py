"""What one of a run's models holds on one GPU under FSDP, in MiB. Nothing here is calibrated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..metadata.families import family_of
from ..metadata.model_metadata import ModelMetadata
from .activations import expert_width, forward_activations, update_activations
from .case import MIB, Case, Outlook
from .fsdp_units import Reduction, Units, backward_units, forward_units, layer_units
from .lengths import Lengths, micro_batches
from .load_holes import load_holes_mib
from .pools import Pools, Update, forward_pools, update_pools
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
    # What PyTorch's allocator reserves for those tensors, stream by stream.
    forward_pools: Pools = field(default_factory=Pools)
    update_pools: Pools = field(default_factory=Pools)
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


class _MicroBatch(NamedTuple):
    """The gradients that an update's micro batch finds and leaves, in bytes."""

    before: float
    after: float
    reduction: Reduction = Reduction()


def role_volumes(case: Case, role: FsdpModel | None, lengths: Lengths, defers: bool) -> RoleVolumes:
    """Size one model's allocations. If verl `defers`, it reduces gradients only once an update."""
    if role is None:
        return RoleVolumes()
    model, units = role.model, _units(case, role, lengths.outlook)
    on_gpu = 0 if role.stays_on_host else role.element_bytes / role.shard_count
    padding = units.layer_padding * model.num_hidden_layers
    is_padding_trained = units.trained or _adapter_padding(case, role)
    trained = role.trained_elements + (padding if is_padding_trained else 0)
    tokens, _ = micro_batches(case.row, lengths, role.inference)
    forward = _forward_instants(role, units, tokens, with_entropy=role.computes_entropy)

    update: dict[str, Instant] = {}
    in_update = Pools()
    if role.training:
        tokens, count = micro_batches(case.row, lengths, role.training)
        gradients = trained * on_gpu
        reduced = gradients
        # With replicas, FSDP2 keeps each all-reduced shard to the end, beside the one it went into.
        is_replicated = not units.is_fsdp1 and role.shard_count < case.row.gpu_count
        if is_replicated and (count > 1 or not units.is_cast):
            reduced += trained * FP32 / role.shard_count
        batches = [_MicroBatch(gradients if count > 1 else 0, reduced)]
        whole = 0.0
        if defers and count > 1:
            whole = role.trained_elements * (BF16 if units.is_fsdp1 else FP32)
            waiting = _MicroBatch(whole if count > 2 else 0, whole, Reduction(happens=False))
            batches = [waiting, _MicroBatch(whole, gradients, Reduction(of_waiting=True))]
        update = _backward_instants(role, units, tokens, batches)
        # On CUDA, Adam takes the roots of all its second moments at once.
        update["optimizer"] = Instant(state=2 * gradients / MIB)
        in_update = update_pools(case, role, units, update, Update(tokens, gradients, whole))

    holes = 0.0
    if units.is_fsdp1 and on_gpu:  # the adapters' small shards go into the holes
        holes = load_holes_mib(model, role.shard_count, role.element_bytes)
        holes = max(0, holes - role.adapter_elements * on_gpu / MIB)
    largest = max(role.root_elements, model.largest_transformer_layer_elements)
    return RoleVolumes(
        shard=(role.elements + padding) * on_gpu / MIB,
        load_holes=holes,
        loading=2 * largest * role.element_bytes / MIB,
        optimizer=2 * trained * on_gpu / MIB,
        gathered=max(each.units for each in forward.values()),
        forward=forward,
        update=update,
        forward_pools=forward_pools(role, units, forward),
        update_pools=in_update,
        left_gathered=0 if role.training or role.reshards_root else forward["logits"].units,
        parameter_offload=role.parameter_offload,
        optimizer_offload=role.optimizer_offload,
    )


def reference_instants(
    case: Case, actor: FsdpModel, tokens: float, outlook: Outlook
) -> dict[str, Instant]:
    """The points of the pass in which a LoRA actor, without its adapters, is the reference."""
    plain = replace(actor, options=replace(actor.options, lora=False))
    units = replace(_units(case, actor, outlook), merged_experts=0)
    instants = _forward_instants(plain, units, tokens, with_entropy=False)
    return {f"reference_{name}": instant for name, instant in instants.items()}


def _forward_instants(
    role: FsdpModel, units: Units, tokens: float, with_entropy: bool
) -> dict[str, Instant]:
    activations = forward_activations(role.model, role.options, tokens, with_entropy)
    points = zip(activations._fields, forward_units(units), activations, strict=True)
    return {name: Instant(0, gathered / MIB, active / MIB) for name, gathered, active in points}


def _backward_instants(
    role: FsdpModel, units: Units, tokens: float, batches: list[_MicroBatch]
) -> dict[str, Instant]:
    """Each point of the backward pass, in the micro batch and the layer where it holds most."""
    active = update_activations(role.model, role.options, tokens)
    # The shares of all gradients that are done at the top layer, and at the end of the layers.
    layer = role.model.largest_transformer_layer_elements / role.elements
    top, end = 0.0, 1.0
    if units.trained:
        top = units.head / role.elements if units.has_split_root else 0
        end = top + role.model.layer_elements / role.elements
    largest: dict[str, tuple[float, float, float]] = {}
    for before, after, reduction in batches:
        outside = backward_units(units, reduction)
        points = [
            ("logits", 0.0, outside.logits, active.logits),
            ("head", 0, outside.head, active.head),
            ("final_norm", top, outside.final_norm, active.final_norm),
            ("embedding", end, outside.embedding, active.between_layers - active.freed_by_layers),
        ]
        if active.scaling:
            points.append(("scaling", 0, outside.scaling, active.scaling))
        if outside.head_gathered:
            points.append(("head_gathered", 0, outside.head_gathered, active.between_layers))
        if outside.head_reduced:
            points.append(("head_reduced", 0, outside.head_reduced, active.between_layers))
        for is_top, done, freed in (True, top, 0), (False, end - layer, active.freed_by_layers):
            inside = layer_units(units, reduction, is_top)
            points += [
                ("mlp", done, inside.mlp, active.mlp - freed),
                ("mlp_inputs", done, inside.mlp_inputs, active.mlp_inputs - freed),
                ("layer_reduced", done, inside.reduced, active.between_layers - freed),
            ]
        for name, done, gathered, activations in points:
            held = before + done * (after - before), gathered, activations
            if sum(held) > sum(largest.get(name, ())):
                largest[name] = held
    return {name: Instant(a / MIB, b / MIB, c / MIB) for name, (a, b, c) in largest.items()}


def _units(case: Case, role: FsdpModel, outlook: Outlook) -> Units:
    model, is_fsdp1 = role.model, case.row.strategy == "fsdp"
    padding = _expert_padding(case, role, outlook) + _adapter_padding(case, role)
    layer = model.largest_transformer_layer_elements + padding
    if not is_fsdp1:
        layer += role.adapter_elements / model.num_hidden_layers
    has_value_head = role.options.value_head
    is_sharded = role.shard_count > 1 or not is_fsdp1
    is_merged = role.adapter_elements and _adapts_experts(case, model)
    return Units(
        is_fsdp1=is_fsdp1,
        shard_count=role.shard_count,
        layer=layer,
        layer_padding=padding,
        layer_count=model.num_hidden_layers,
        down_projection=0 if model.has_experts else model.hidden_size * model.intermediate_size,
        root=role.root_elements + (model.hidden_size + 1 if has_value_head else 0),
        embedding=model.embedding_elements,
        head=0 if has_value_head else model.embedding_elements,
        tied=model.tie_word_embeddings,
        trained=bool(role.training and not role.adapter_elements),
        stays_gathered=bool(role.training and is_sharded and not case.stack.reshard_after_forward),
        is_cast=role.element_bytes != BF16 or role.stays_on_host,
        merged_experts=_stacked_experts(case, model, outlook) if is_merged else 0,
        checkpointing=role.options.gradient_checkpointing,
    )


def _stacked_experts(case: Case, model: ModelMetadata, outlook: Outlook) -> float:
    """The elements of a layer's experts, if they are stacked into two tensors.

    transformers 5 stacks them. The lower bound allows for transformers 4, as older verl has.
    """
    if outlook == Outlook.LOW or not case.release.has_engine_workers:
        return 0
    return 3 * model.hidden_size * expert_width(model) * (model.num_experts or 0)


def _adapter_padding(case: Case, role: FsdpModel) -> float:
    """FSDP2 deals out an adapter's first matrix by its rows, of which it has only the rank."""
    model, rank = role.model, case.row.lora_rank
    is_dealt = case.row.strategy == "fsdp2" and case.release.has_engine_workers
    if not (is_dealt and rank) or role.options.value_head or model.has_experts:
        return 0
    shapes = model.linear_shapes(model.has_fused_projections)
    first = role.adapter_elements * sum(inputs for _, inputs in shapes) / sum(map(sum, shapes))
    return first * (-rank % role.shard_count) / rank / model.num_hidden_layers


def _expert_padding(case: Case, role: FsdpModel, outlook: Outlook) -> float:
    """FSDP2 gives each GPU whole experts, and pads a layer until all GPUs have equally many."""
    count = role.model.num_experts
    if not count or case.row.strategy == "fsdp":
        return 0
    return _stacked_experts(case, role.model, outlook) * (-count % role.shard_count) / count


def _adapts_experts(case: Case, model: ModelMetadata) -> bool:
    family = family_of(model.model_type)
    targets = {name.rpartition(".")[2] for name in case.stack.target_modules}
    reaches_mlp = not targets <= {"q_proj", "k_proj", "v_proj", "o_proj"}
    return reaches_mlp and (family is None or family.adapted_experts)
