"""Tell the run's own processes on a GPU from everyone else's."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..devices.base import DeviceProcess, ProcessRole, Source
from ..process_tree import ProcessTree
from ..trace.format import Finding

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's fixed inode for it


class ForeignWatch:
    """Looks for processes that are on a GPU but not in the run's tree."""

    def __init__(self, source: Source, tree: ProcessTree, resident_limit_mib: float) -> None:
        """Displays and servers may hold less than `resident_limit_mib` of a GPU between them."""
        self._source = source
        self._tree = tree
        self._resident_limit_mib = resident_limit_mib
        self._ours: dict[str, set[int]] = defaultdict(set)  # at each GPU's last listing
        self._unseen: dict[str, set[int]] = defaultdict(set)
        self._shares_pids_with_driver = _in_first_pid_namespace()

    def run_is_on(self, uuid: str) -> bool:
        return bool(self._ours[uuid])

    def own_pids(self) -> set[int]:
        return set().union(*self._ours.values())

    def findings(self, uuid: str) -> list[tuple[Finding, str]]:
        """List a GPU's processes, and report those that are not the run's. Raises DeviceError."""
        listed = self._source.processes(uuid)
        if listed is None:
            return [(Finding.UNATTRIBUTED, f"{uuid} does not list its processes.")]
        known, unseen_before = self._ours[uuid], self._unseen[uuid]
        inside = {p.pid: p.pid in known or self._tree.contains(p.pid) for p in listed}
        self._ours[uuid] = {pid for pid in inside if inside[pid]}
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


def _in_first_pid_namespace() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        return False
