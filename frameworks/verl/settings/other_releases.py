"""What changes if a launch is for another release than the one that it is taken for."""

from typing import Any

from ..keys import MICRO_BATCHES
from ..stack import OtherReading, Stack
from .columns import Columns

# The counts whose default, or whose key's meaning, differs between releases.
_COUNTS = (*MICRO_BATCHES, "max_num_seqs", "max_model_len")
_ONLY_WORDS = ("notes", "differences", "loss_settings")


def other_reading(own: tuple[Columns, Stack], other: tuple[Columns, Stack]) -> OtherReading:
    """Compare two readings of one launch."""
    (columns, stack), (other_columns, other_stack) = own, other
    # The choice keeps its reason and the name that the user gave, which a row is checked against.
    version, changes = other_columns.choice.version, other_columns.choice.changes
    choice = stack.release_choice._replace(version=version, changes=changes, others=())
    fields = {name: value for name, value in vars(other_stack).items() if name not in _ONLY_WORDS}
    return OtherReading(
        columns=_differing(_values(columns), _values(other_columns)),
        fields=_differing(vars(stack), fields | {"release_choice": choice}),
    )


def _values(columns: Columns) -> dict[str, Any]:
    counts = {name: columns.count(name, 0) for name in _COUNTS}
    return counts | {"enforce_eager": columns.flag("enforce_eager")}


def _differing(own: dict[str, Any], other: dict[str, Any]) -> tuple[tuple[str, Any, Any], ...]:
    return tuple((name, own[name], value) for name, value in other.items() if value != own[name])
