"""The host memory of a process tree, with each page counted once.

The kernel's counters are cheap to read, but count a shared page in every process that maps it. A
survey of the page tables (PSS) divides it among them, but takes long. So surveys run now and then
on a thread, and each reading carries the last one forward by the counters. Where those leave doubt,
the reading is the lower value: too high a reading would end a run that fits.
"""

import math
import re
import threading
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .process_tree import ProcessTree, process_status, read_kernel_file

_SURVEY_CORE_SHARE = 0.05
_COUNTERS = re.compile(rb"\n(VmRSS|RssFile|RssShmem):\s+(\d+)")
_PROPORTIONS = re.compile(rb"\n(Pss\w*):\s+(\d+)")


class _KiB(NamedTuple):
    """Resident memory, by what backs it."""

    anonymous: int = 0
    file: int = 0
    shared_memory: int = 0


class _Account(NamedTuple):
    forked: bool  # it has not called exec since its fork, so it may share anonymous pages
    mapped: _KiB  # the kernel's counters
    share: _KiB  # the part of them that is counted in no other process


class TreeMemory:
    """Reads the memory of one process tree. Call it from one thread only."""

    def __init__(
        self, root_pid: int, survey_pause_seconds: float, stable_pause_seconds: float = 0
    ) -> None:
        """Surveys are `stable_pause_seconds` apart while nothing changes that can be shared."""
        self._tree = ProcessTree(root_pid)
        self._stable_pause_seconds = stable_pause_seconds
        self._sharing_kib: object = None  # each process's counters at the latest reading
        self._needs_a_survey = True
        self._survey_pause_seconds = survey_pause_seconds
        self._survey_due = time.monotonic() + survey_pause_seconds
        self._accounts: dict[int, _Account] = {}

    def read_mib(self, confirm_above_mib: float = math.inf) -> float:
        """The tree's memory. It waits for a survey if shared pages may put it above the limit."""
        accounts = self._updated_accounts()
        certain, likely = _totals_mib(accounts.values())
        if certain <= confirm_above_mib < likely:
            # A share can be too high: the counters miss a mapping that replaces one of its size, a
            # spike inside a survey, and that a page which comes back from swap is a shared one.
            self.survey()
            return min(likely, _totals_mib(self._updated_accounts().values())[1])
        # Every reading is compared, since a mapping may go and come back between two surveys.
        sharing_kib = {pid: (a.mapped.file, a.mapped.shared_memory) for pid, a in accounts.items()}
        has_forks = any(a.forked for a in accounts.values())  # copy-on-write moves no counter
        self._needs_a_survey |= has_forks or sharing_kib != self._sharing_kib
        self._sharing_kib = sharing_kib
        wait_seconds = 0 if self._needs_a_survey else self._stable_pause_seconds
        if len(accounts) > 1 and time.monotonic() >= self._survey_due + wait_seconds:
            self._needs_a_survey = False
            self._start_survey()
        return likely

    def survey(self) -> None:
        """Bring the readings up to date now, however long that takes."""
        self._accounts = _survey(self._tree.members())

    def _start_survey(self) -> None:
        pids = list(self._tree.members())
        self._survey_due = math.inf
        try:
            threading.Thread(target=self._survey_and_pause, args=[pids], daemon=True).start()
        except RuntimeError:  # the run has used up the threads allowed; try at the next reading
            self._survey_due = 0

    def _survey_and_pause(self, pids: list[int]) -> None:
        self._accounts = _survey(pids)
        pause_seconds = max(self._survey_pause_seconds, time.thread_time() / _SURVEY_CORE_SHARE)
        self._survey_due = time.monotonic() + pause_seconds

    def _updated_accounts(self) -> dict[int, _Account]:
        accounts = self._accounts  # a survey may put another in its place at any moment
        pids = self._tree.members()
        for pid in accounts.keys() - pids:
            del accounts[pid]
        for pid in pids:
            if pid in accounts:
                accounts[pid] = _carried_forward(pid, accounts[pid])
            elif account := _new_account(pid):
                accounts[pid] = account
        return accounts


def _totals_mib(accounts: Collection[_Account]) -> tuple[float, float]:
    """The memory that the counters alone prove, and the likely total by the last survey."""
    unforked = sum(a.mapped.anonymous for a in accounts if not a.forked)  # none is shared
    certain = _largest(_KiB(anonymous=unforked), *(a.mapped for a in accounts))
    shares = _KiB(*map(sum, zip(*(a.share for a in accounts), strict=True)))
    return sum(certain) / 1024, sum(_largest(certain, shares)) / 1024


def _largest(*amounts: _KiB) -> _KiB:
    return _KiB(*map(max, zip(*amounts, strict=True)))


def _new_account(pid: int) -> _Account | None:
    """The first account of a process. None if it has ended, or is between vfork and exec."""
    status = process_status(pid)  # read first, so that after an exec the counters are new too
    if status is None:
        return None
    if not status.forked:
        mapped = _mapped(pid)
        return _Account(False, mapped, _KiB(mapped.anonymous))
    before, mapped, after = _mapped(status.parent), _mapped(pid), _mapped(status.parent)
    # After vfork it shows its parent's counters, which the parent's other threads may be moving.
    if min(before.file, after.file) <= mapped.file <= max(before.file, after.file):
        return None
    return _Account(True, mapped, _KiB())


def _carried_forward(pid: int, account: _Account) -> _Account:
    """Update an account by the counters. Only new anonymous pages are surely its own."""
    status = process_status(pid) if account.forked else None
    old, new, share = account.mapped, _mapped(pid), account.share
    share = _KiB(
        max(0, share.anonymous + new.anonymous - old.anonymous),
        max(0, share.file - max(0, old.file - new.file)),
        max(0, share.shared_memory - max(0, old.shared_memory - new.shared_memory)),
    )
    return _Account(status.forked if status else account.forked, new, share)


def _survey(pids: Iterable[int]) -> dict[int, _Account]:
    accounts = {pid: account for pid in pids if (account := _new_account(pid))}
    for pid, (forked, at_start, _) in accounts.items():
        before, share, after = _mapped(pid), _proportional(pid), _mapped(pid)
        mapped = _largest(before, after)
        # What it mapped since the survey began may have been counted whole in an earlier process.
        share = _KiB(
            share.anonymous,
            max(0, share.file - max(0, mapped.file - at_start.file)),
            max(0, share.shared_memory - max(0, mapped.shared_memory - at_start.shared_memory)),
        )
        accounts[pid] = _Account(forked, mapped, _KiB(*map(min, share, mapped)))
    return accounts


def _mapped(pid: int) -> _KiB:
    found = dict(_COUNTERS.findall(read_kernel_file(f"/proc/{pid}/status")))
    file, shared_memory = int(found.get(b"RssFile", 0)), int(found.get(b"RssShmem", 0))
    return _KiB(int(found.get(b"VmRSS", 0)) - file - shared_memory, file, shared_memory)


def _proportional(pid: int) -> _KiB:
    found = dict(_PROPORTIONS.findall(read_kernel_file(f"/proc/{pid}/smaps_rollup")))
    if b"Pss_Anon" in found:
        return _KiB(*(int(found[name]) for name in (b"Pss_Anon", b"Pss_File", b"Pss_Shmem")))
    mapped = _mapped(pid)  # older kernels give only the sum
    return _KiB(max(0, int(found.get(b"Pss", 0)) - mapped.file - mapped.shared_memory))
