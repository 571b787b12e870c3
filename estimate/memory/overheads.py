"""What a GPU holds beyond the tensors. These are the only figures that are fitted."""

from typing import NamedTuple


class Constants(NamedTuple):
    """Calibration on measurements starts from these defaults."""

    context_mib: float = 2500  # the driver, two CUDA contexts, NCCL and library workspaces
    graph_mib_per_sequence: float = 4  # CUDA graphs, which never sleep
    sync_mib: float = 500  # the weight sync's own overhead
    prefill_share: float = 1  # of the activations of prefilling every prompt at once
    sampler_copies: float = 4  # of the running sequences' fp32 logits
    update_mib: float = 300  # what a backward pass adds: kernels, workspaces and NCCL's buffers
    rocm_context_mib: float = 1500
    lingering_share: float = 1  # of the update's memory, still held when the engine wakes
    lingering_mib: float = 1000  # still held then, whatever the update's size
    # These come from a replay of the allocator, and are never fitted.
    activation_slack: float = 1.04  # reserved over allocated, as freed blocks leave gaps
    cached_share: float = 1  # of the free blocks in pools.py; at 0, demand is what a run needs


NOT_FITTED = ("activation_slack", "cached_share")

# Under these, demand is the allocated tensors and the least context that any run holds: a floor.
TENSORS_ONLY = Constants(
    context_mib=1000,
    graph_mib_per_sequence=0,
    sync_mib=0,
    prefill_share=0,
    sampler_copies=0,
    update_mib=0,
    rocm_context_mib=1000,
    lingering_share=0,
    lingering_mib=0,
    activation_slack=1,
    cached_share=0,
)
