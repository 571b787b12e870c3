"""Watch the GPUs that a run could reach, but that were not given to it."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..devices.base import DeviceError, Source
from ..process_tree import ProcessTree, read_kernel_file
from ..trace.format import Finding
from .foreign_processes import ForeignWatch

_USE_MIB = 100  # less than the smallest context that a process makes on a GPU
_RELEASE_WINDOW_SECONDS = 15  # one trainer's workers free their GPUs within this time
_OTHERS = (Finding.FOREIGN, Finding.RESIDENT)


class SpareWatch:
    """Finds the run on a spare GPU: it is listed there, or memory grew and nobody else is."""

    def __init__(
        self,
        source: Source,
        uuids: Sequence[str],
        processes: ForeignWatch,
        visibility: "VisibilityWatch | None",
    ) -> None:
        """`visibility` is given if the GPUs are only hidden, so that others may use them."""
        self._source, self._processes, self._visibility = source, processes, visibility
        self._lowest_mib = dict.fromkeys(uuids, math.inf)
        self._latest_mib = dict.fromkeys(uuids, 0.0)
        self._fell_at = dict.fromkeys(uuids, -math.inf)
        self._own_lowest_mib, self._own_are_held, self._own_freed_at = math.inf, False, -math.inf
        self._grown: set[str] = set()
        self._freed_with_own: set[str] = set()
        self._with_the_run: set[str] = set()
        self._with_others: set[str] = set()

    def sample(self, own_mib: float) -> None:
        """Read the spare GPUs' memory. `own_mib` is what the run's own GPUs hold now."""
        now = time.monotonic()
        self._own_lowest_mib = min(self._own_lowest_mib, own_mib)
        were_held = self._own_are_held
        self._own_are_held = own_mib >= self._own_lowest_mib + _USE_MIB
        if were_held and not self._own_are_held:
            self._own_freed_at = now
        for uuid, lowest_mib in self._lowest_mib.items():
            with suppress(DeviceError):
                used_mib = self._source.used_mib(uuid)
                if used_mib - lowest_mib >= _USE_MIB:
                    self._grown.add(uuid)
                if self._latest_mib[uuid] - used_mib >= _USE_MIB:
                    self._fell_at[uuid] = now
                if abs(self._fell_at[uuid] - self._own_freed_at) <= _RELEASE_WINDOW_SECONDS:
                    self._freed_with_own.add(uuid)
                self._lowest_mib[uuid], self._latest_mib[uuid] = min(lowest_mib, used_mib), used_mib

    def list_processes(self) -> None:
        for uuid in self._lowest_mib:
            with suppress(DeviceError):
                if any(kind in _OTHERS for kind, _ in self._processes.findings(uuid)):
                    self._with_others.add(uuid)
                if self._processes.run_is_on(uuid):
                    self._with_the_run.add(uuid)
        if self._visibility and self._lowest_mib:
            self._visibility.look()

    def strays(self, run_has_ended: bool) -> list[str]:
        """A sentence for each spare GPU that the run used."""
        # Growth alone counts only at the end, because someone else may still be listed there.
        unexplained = self._grown - self._with_others if run_has_ended else set()
        # A driver may not list a neighbour in another container, so growth needs a second sign.
        if self._visibility and not self._visibility.was_widened:
            unexplained &= self._freed_with_own
        used = self._with_the_run | unexplained
        return [f"The run used {uuid}, which it was not given." for uuid in sorted(used)]


class VisibilityWatch:
    """Finds a process of the job that was started with more visible GPUs than the job had."""

    def __init__(self, root_pid: int, lists: Mapping[str, str]) -> None:
        """`lists` holds the job's CUDA_VISIBLE_DEVICES and similar variables."""
        self._tree, self._lists = ProcessTree(root_pid), lists
        self.was_widened = False

    def look(self) -> None:
        for pid in () if self.was_widened else self._tree.members():
            entries = os.fsdecode(read_kernel_file(f"/proc/{pid}/environ")).split("\0")
            variables = dict(entry.partition("=")[::2] for entry in entries)
            # Only the job's processes have this, unless they wrote a title over their variables.
            if "RLVRAM_EVENTS" in variables and self._shows_more(variables):
                self.was_widened = True

    def _shows_more(self, variables: Mapping[str, str]) -> bool:
        return any(
            name not in variables or not {*variables[name].split(",")} <= {*given.split(","), ""}
            for name, given in self._lists.items()
        )
