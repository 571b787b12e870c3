"""Tell the run's own processes on its GPUs from everyone else's."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..devices.base import Source
from ..process_tree import ProcessTree

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's fixed inode for it


class ForeignWatch:
    """Looks for processes that compute on the run's GPUs but are not in its tree."""

    def __init__(self, source: Source, uuids: Sequence[str], tree: ProcessTree) -> None:
        self._source = source
        self._uuids = uuids
        self._tree = tree
        self._ours: set[int] = set()
        self._unseen: set[int] = set()
        self._shares_pids_with_driver = _in_first_pid_namespace()

    def poll(self) -> Iterator[tuple[str, str]]:
        """Findings as (kind, detail). `unattributed` means that we cannot tell whose it is."""
        ours, unseen = set(), set()
        for uuid in self._uuids:
            pids = self._source.processes(uuid)
            if pids is None:
                yield "unattributed", f"{uuid} does not list its processes."
            for pid in pids or ():
                inside = pid in self._ours or self._tree.contains(pid)
                if inside:
                    ours.add(pid)
                elif inside is None and pid not in self._unseen:
                    unseen.add(pid)  # perhaps ours, and just ended: look once more
                elif inside is None and not self._shares_pids_with_driver:
                    unseen.add(pid)
                    yield "unattributed", f"{uuid} lists processes of another pid namespace."
                else:
                    yield "foreign", f"Process {pid} on {uuid} is not part of the run."
        self._ours, self._unseen = ours, unseen


def _in_first_pid_namespace() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        return False
