"""Name a process so that others can tell later whether it still runs."""

import os

from ...monitors.process_tree import process_status, read_kernel_file, seconds_since_boot
from .records import ProcessId


def identify(pid: int | None = None) -> ProcessId:
    pid = pid or os.getpid()
    return ProcessId(host=os.uname().nodename, boot=_boot(), pid=pid, start_ticks=_start_ticks(pid))


def is_alive(process: ProcessId) -> bool | None:
    """Whether the process still runs. None if it is on another machine."""
    if process["host"] != os.uname().nodename:
        return None
    return process["boot"] == _boot() and _start_ticks(process["pid"]) == process["start_ticks"] > 0


def _boot() -> str:
    return read_kernel_file("/proc/sys/kernel/random/boot_id").decode().strip()


def _start_ticks(pid: int) -> int:
    """When the process started, in ticks since boot, or 0 if it has ended."""
    status = process_status(pid)
    return status.start_ticks if status and status.running else 0


def age_seconds() -> float:
    """How long this process has existed, its interpreter's start-up included."""
    born = _start_ticks(os.getpid()) / os.sysconf("SC_CLK_TCK")
    return max(0, seconds_since_boot() - born)
