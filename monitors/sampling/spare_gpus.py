"""Watch the GPUs that a run could reach, but that were not given to it."""

import math
from collections.abc import Sequence
from contextlib import suppress

from ..devices.base import DeviceError, Source
from ..trace.format import Finding
from .foreign_processes import ForeignWatch

_USE_MIB = 100  # less than the smallest context that a process makes on a GPU
_OTHERS = (Finding.FOREIGN, Finding.RESIDENT)


class SpareWatch:
    """The run used a GPU if it was listed there, or if memory grew and nobody else was."""

    def __init__(self, source: Source, uuids: Sequence[str], processes: ForeignWatch) -> None:
        self._source = source
        self._processes = processes
        self._lowest_mib = dict.fromkeys(uuids, math.inf)
        self._grown: set[str] = set()
        self._with_the_run: set[str] = set()
        self._with_others: set[str] = set()

    def sample(self) -> None:
        for uuid, lowest_mib in self._lowest_mib.items():
            with suppress(DeviceError):
                used_mib = self._source.used_mib(uuid)
                self._lowest_mib[uuid] = min(lowest_mib, used_mib)
                if used_mib - lowest_mib >= _USE_MIB:
                    self._grown.add(uuid)

    def list_processes(self) -> None:
        for uuid in self._lowest_mib:
            with suppress(DeviceError):
                if any(kind in _OTHERS for kind, _ in self._processes.findings(uuid)):
                    self._with_others.add(uuid)
                if self._processes.run_is_on(uuid):
                    self._with_the_run.add(uuid)

    def strays(self, surely: bool) -> list[str]:
        """Growth alone counts only at the end, as someone else may yet be listed there."""
        used = (
            self._with_the_run if surely else self._with_the_run | (self._grown - self._with_others)
        )
        return [f"The run used {uuid}, which it was not given." for uuid in sorted(used)]
