"""What verl's step metrics say about the step itself."""

from collections.abc import Mapping

_FAILURE_COUNTS = (
    # Every version: the share of responses that came back empty.
    "response/aborted_ratio",
    # From 0.9, and only when failed prompts are replaced by others.
    "training/rollout_failure/evicted_samples",
    "validation/rollout_failure/evicted_samples",
    # By default 0.9 pads over failed rollouts and reports nothing, so our hook counts the padding.
    "rlvram/padded_sequences",
)


def failed_rollouts(metrics: Mapping[str, float]) -> bool:
    """Whether the step ran on fewer real responses than asked for, and so at less memory."""
    counts = (metrics.get(name) for name in _FAILURE_COUNTS)
    return any(isinstance(count, int | float) and count > 0 for count in counts)
