"""Check the columns and values of a protocol's `search.probes`, which no row's check covers."""

from collections.abc import Iterator, Sequence

from ..errors import Problem, nearest
from ..probing.stages import OFFLOAD_COLUMNS, RESTART_COLUMNS, SPLIT_COLUMNS, UTILIZATION
from ..response_lengths import RESPONSE_LENGTH
from ..schema import Probing

PROBED_COLUMNS = (
    *dict.fromkeys(column for split in SPLIT_COLUMNS.values() for column in split),
    *(*OFFLOAD_COLUMNS, *RESTART_COLUMNS),
)
# These only make a start-up that probes shorter or leaner.
_OF_A_START = (
    *("total_training_steps", "train_batch_size", "critic_mini_batch_size"),
    *("generation_batch_size", "max_model_len"),
)
_SWITCHES = (
    *(split.dynamic for split in SPLIT_COLUMNS.values()),
    *(*OFFLOAD_COLUMNS, "enforce_eager", "use_fused_kernels"),
)


def probing_problems(probes: Probing) -> Iterator[Problem]:
    for start in probes.starts:
        for column, value in start.items():
            yield from _problems("starts", column, [value], (*PROBED_COLUMNS, *_OF_A_START))
    for column in probes.held:
        yield from _problems("held", column, [], PROBED_COLUMNS)
    for column, values in probes.values.items():
        yield from _problems("values", column, values, (*PROBED_COLUMNS, RESPONSE_LENGTH))
    for column, values in probes.restarts.items():
        yield from _problems("restarts", column, values, RESTART_COLUMNS)


def _problems(
    key: str, column: str, values: Sequence[object], known: Sequence[str]
) -> Iterator[Problem]:
    place = f"search.probes.{key}"
    if column not in known:
        fix = f"did you mean {nearest(column, known)!r}?"
        yield Problem(place, f"names {column!r}, which it cannot take.", fix)
        return
    for value in values:
        if wanted := _wanted_instead(column, value):
            yield Problem(f"{place}, {column}", f"has {value!r:.80}.", f"give {wanted}, unquoted.")


def _wanted_instead(column: str, value: object) -> str:
    """The kind of value that the column takes, or "" if this is one."""
    if column in _SWITCHES:
        return "" if isinstance(value, bool) else "true or false"
    if column == UTILIZATION:
        is_share = isinstance(value, int | float) and value is not True and 0 < value <= 1
        return "" if is_share else "a share above 0 and up to 1"
    return "" if type(value) is int and value > 0 else "a whole number above 0"
