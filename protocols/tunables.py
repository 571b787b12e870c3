"""Declare the settings of a training framework that trade memory for speed.

The advice on a log reads these declarations inside a run's supervisor, so no pydantic is loaded.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any


class Memory(IntEnum):
    """What the peak does when a setting is raised or turned on."""

    RISES = 1
    FALLS = -1


@dataclass(frozen=True)
class Tunable:
    """A setting that trades memory for speed, as in `Tunable("width", Memory.RISES)`.

    A framework lists its tunables by what saving memory with them costs in speed, cheapest first.
    """

    name: str  # a column, or the framework's own name for a setting that has none
    memory: Memory
    _: KW_ONLY
    # Given the present value, this returns the values worth predicting, in rising order.
    values: Callable[[Any], Sequence[Any]] | None = None
    # `fit` varies it without being asked, over these few values around the present one.
    near_values: Callable[[Any], Sequence[Any]] | None = None
    least: float = 1  # no advice goes below this
    most: float = float("inf")
    changes_training: bool = False  # another value gives other gradients
    # The peak never moves against `memory`, so a search may skip a candidate on the strength of
    # another. Changing this for a released setting breaks the replay of stored searches.
    is_monotonic: bool = True

    def values_around(self, present: Any) -> list[Any]:
        """The values worth trying in rising order, with the present one among them."""
        return sorted({present, *(self.values(present) if self.values else ())})

    def leaner_values(self, present: Any) -> list[Any]:
        """The values that need less memory than the present one, the nearest first."""
        values = self.values_around(present)
        if self.memory is Memory.RISES:
            return [value for value in reversed(values) if value < present]
        return [value for value in values if value > present]


def memory_directions(tunables: Iterable[Tunable]) -> dict[str, int]:
    """1 for each setting whose rise never lowers the peak, and -1 where it never raises it."""
    return {each.name: int(each.memory) for each in tunables if each.is_monotonic}


def off_and_on(_present: bool) -> tuple[bool, bool]:
    """The values of a switch."""
    return False, True
