"""Turn measurements into curves of a stage's time and memory over its size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from ....protocols.probing.records import Settings
from ....protocols.probing.stages import (
    OFFLOAD_COLUMNS,
)
from .names import amount, capitalized, listed, stage_name

OWN, ADVISED = "yours", "advised"
FUSED = "use_fused_kernels"

# Where a measurement lies: the unit of its size, and the size. None if it has no place.
Place = tuple[str, Any] | None


@dataclass(frozen=True)
class Size:
    """What was measured of one stage at one setting."""

    name: str
    value: float | None  # None for a setting that is no number, such as a start-up's
    peak_mib: float | None
    seconds: float | None
    is_out_of_memory: bool
    role: str  # OWN, ADVISED, both, or neither
    unlike: tuple[str, ...]  # how its offload or kernels differed from the advice's


@dataclass(frozen=True)
class Curve:
    """One stage's sizes of one unit, in rising order."""

    stage: str  # empty for the whole run
    unit: str
    sizes: list[Size]
    from_probes: bool

    @property
    def unlike(self) -> tuple[str, ...]:
        """How all of its sizes differed from the advice."""
        ways = [size.unlike for size in self.sizes if size.peak_mib is not None]
        return tuple(way for way in ways[0] if all(way in each for each in ways)) if ways else ()

    def remark(self, size: Size) -> str:
        """How one size differed from the advice, beyond what all of them share."""
        return ", ".join(way for way in size.unlike if way not in self.unlike)

    @property
    def title(self) -> str:
        title = f"{capitalized(stage_name(self.stage) or 'the whole run')}, by {self.unit}"
        return f"{title} (measured with {listed(self.unlike)})" if self.unlike else title


class Seen(NamedTuple):
    """One measurement of one stage."""

    settings: Settings
    peak_mib: float | None
    seconds: float | None
    is_out_of_memory: bool = False


@dataclass
class Curves:
    """Turns a search's measurements into curves, and marks the own and the advised setting."""

    roles: dict[str, Settings]
    from_probes: bool
    curves: list[Curve] = field(default_factory=list)

    def add(self, stage: str, seen: list[Seen], place: Callable[[Settings], Place]) -> None:
        groups: dict[str, dict[Any, list[Seen]]] = {}
        for each in seen:
            has_figure = each.peak_mib is not None or each.seconds or each.is_out_of_memory
            if has_figure and (found := place(each.settings)):
                groups.setdefault(found[0], {}).setdefault(found[1], []).append(each)
        roles: dict[Place, list[str]] = {}
        for role, settings in self.roles.items() if groups else ():
            roles.setdefault(found := place(settings), []).append(role)
            if found:  # a size that was too large to try still has its place
                groups.setdefault(found[0], {}).setdefault(found[1], [])
        for unit, by_size in sorted(groups.items()):
            is_numeric = not any(isinstance(value, str) for value in by_size)
            sizes = [
                self._size(value, by_size[value], roles.get((unit, value), []))
                for value in (sorted(by_size) if is_numeric else by_size)
            ]
            self.curves.append(Curve(stage, unit, sizes, self.from_probes))

    def _size(self, value: Any, seen: list[Seen], roles: list[str]) -> Size:
        """A size may be measured under several settings. Those nearest the advice stand for it."""
        wanted = self.roles.get(roles[-1] if roles else ADVISED) or self.roles.get(OWN, {})

        def nearest(found: list[Seen]) -> list[Seen]:
            far = [sum(e.settings.get(c) != v for c, v in wanted.items()) for e in found]
            return [each for each, distance in zip(found, far, strict=True) if distance == min(far)]

        memory = nearest([e for e in seen if e.peak_mib is not None or e.is_out_of_memory])
        timed = [each.seconds or 0 for each in nearest([e for e in seen if e.seconds])]
        failed = any(each.is_out_of_memory for each in memory)
        return Size(
            name=amount(value),
            value=None if isinstance(value, str) else value,
            peak_mib=None if failed else max((e.peak_mib or 0 for e in memory), default=None),
            seconds=median(timed) if timed else None,
            is_out_of_memory=failed,
            role=", ".join(roles),
            unlike=self._unlike(memory[0].settings) if memory else (),
        )

    def _unlike(self, settings: Settings) -> tuple[str, ...]:
        usual = self.roles.get(ADVISED) or self.roles.get(OWN, {})
        more = sum(
            bool(settings[column]) - bool(usual.get(column))
            for column in OFFLOAD_COLUMNS
            if column in settings
        )
        ways = ["more offload" if more > 0 else "less offload"] if more else []
        if FUSED in settings and bool(settings[FUSED]) != bool(usual.get(FUSED)):
            ways.append("fused kernels" if settings[FUSED] else "no fused kernels")
        return tuple(ways)
