"""Find other people's processes on the run's GPUs, and the run on GPUs that it was not given."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..devices.base import DeviceError, DeviceProcess, ProcessRole, Source
from ..process_tree import ProcessTree, read_kernel_file
from ..trace.format import Finding

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's fixed inode for it
_USE_MIB = 100  # less than the smallest context that a process makes on a GPU
_RELEASE_WINDOW_SECONDS = 15  # one trainer's workers free their GPUs within this time
_OTHERS = (Finding.FOREIGN, Finding.RESIDENT)


class ForeignWatch:
    """Looks for processes that are on a GPU but not in the run's tree."""

    def __init__(self, source: Source, tree: ProcessTree, resident_limit_mib: float) -> None:
        """Displays and servers may hold less than `resident_limit_mib` of a GPU between them."""
        self._source = source
        self._tree = tree
        self._resident_limit_mib = resident_limit_mib
        self.ours: dict[str, set[int]] = defaultdict(set)  # the run's pids, at each GPU's listing
        self._unseen: dict[str, set[int]] = defaultdict(set)
        self._shares_pids_with_driver = False
        with suppress(OSError):
            namespace = Path("/proc/self/ns/pid").stat().st_ino
            self._shares_pids_with_driver = namespace == _FIRST_PID_NAMESPACE

    def findings(self, uuid: str) -> list[tuple[Finding, str]]:
        """List a GPU's processes, and report those that are not the run's. Raises DeviceError."""
        listed = self._source.processes(uuid)
        if listed is None:
            return [(Finding.UNATTRIBUTED, f"{uuid} does not list its processes.")]
        known, unseen_before = self.ours[uuid], self._unseen[uuid]
        inside = {p.pid: p.pid in known or self._tree.contains(p.pid) for p in listed}
        self.ours[uuid] = {pid for pid in inside if inside[pid]}
        self._unseen[uuid] = unseen = {pid for pid in inside if inside[pid] is None}
        # A process that is not in /proc may be ours and just ended, so it must be listed twice.
        others = [p for p in listed if inside[p.pid] is False or p.pid in unseen & unseen_before]
        return list(self._judge(uuid, others)) if others else []

    def _judge(self, uuid: str, others: list[DeviceProcess]) -> Iterator[tuple[Finding, str]]:
        resident_mib = sum(p.used_mib or 0 for p in others if p.role is not ProcessRole.COMPUTE)
        for pid, used_mib, role in others:
            process = f"Process {pid} on {uuid}"
            if role is not ProcessRole.COMPUTE and used_mib is None:
                yield Finding.UNATTRIBUTED, f"{process} holds an unknown amount of memory."
            elif role is not ProcessRole.COMPUTE and resident_mib < self._resident_limit_mib:
                yield Finding.RESIDENT, f"{process} is a display or a server."
            elif role is ProcessRole.SERVER:
                yield Finding.UNATTRIBUTED, f"{process} holds memory for unknown clients."
            elif pid in self._unseen[uuid] and not self._shares_pids_with_driver:
                yield Finding.UNATTRIBUTED, f"{uuid} lists processes of another pid namespace."
            else:
                yield Finding.FOREIGN, f"{process} is not part of the run."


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
                if self._processes.ours[uuid]:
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
            for name, given in self._lists.items() if "RLVRAM_EVENTS" in variables else ():
                if name not in variables or {*variables[name].split(",")} - {*given.split(","), ""}:
                    self.was_widened = True
