"""The columns that verl ignores because of a script's other settings."""

from ..batch_rules import MICRO_BATCHES
from .batches import REFERENCE, UPDATE, Batches

TOKEN_BUDGET, OFFLOADS = "max_tokens_per_gpu", ("parameter_offload", "optimizer_offload")


def why_idle(launch: Batches, column: str) -> str | None:
    """The setting with which verl ignores this column, if there is one."""
    is_dynamic = not launch.is_used(UPDATE)
    if column == (UPDATE if is_dynamic else TOKEN_BUDGET):
        return f"with use_dynamic_bsz {is_dynamic}"
    if column in MICRO_BATCHES and not launch.is_used(column):
        return "with dynamic batches" + (", or with no KL term" if column == REFERENCE else "")
    switch = launch.settings.engine.offloads_itself
    return f"with {switch}" if column in OFFLOADS and launch.settings.flag(switch) else None
