"""What a GPU holds beyond the tensors. These are the only figures that are fitted."""

from typing import NamedTuple


class Constants(NamedTuple):
    """The constants that are calibrated on measurements. Calibration starts from the defaults."""

    context_mib: float = 2500  # the driver, two CUDA contexts, NCCL and library workspaces
    graph_mib_per_sequence: float = 4  # CUDA graphs, which never sleep
    sync_mib: float = 500  # the weight sync's own overhead
    prefill_share: float = 1  # of the activations of prefilling every prompt at once
    sampler_copies: float = 4  # of the running sequences' fp32 logits
    inference_slack: float = 1.05  # reserved over allocated, for a forward pass's activations
    training_slack: float = 1.05  # the same ratio for an update's activations
    cached_share: float = 1  # of the free blocks in pools.py; it is 1 or 0, and never fitted
    update_mib: float = 300  # what a backward pass adds: kernels, workspaces and NCCL's buffers
    rocm_context_mib: float = 1500
    lingering_share: float = 1  # of the update's memory, still held when the engine wakes
    lingering_mib: float = 1000  # still held then, whatever the update's size


# Under these, demand is the allocated tensors and the least context that any run holds: a floor.
TENSORS_ONLY = Constants(
    context_mib=1000,
    graph_mib_per_sequence=0,
    sync_mib=0,
    prefill_share=0,
    sampler_copies=0,
    inference_slack=1,
    training_slack=1,
    cached_share=0,
    update_mib=0,
    rocm_context_mib=1000,
    lingering_share=0,
    lingering_mib=0,
)
