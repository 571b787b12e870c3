"""Name a process so that others can tell later whether it still runs."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from .records import ProcessId


def identify(pid: int | None = None) -> ProcessId:
    pid = pid or os.getpid()
    return ProcessId(host=os.uname().nodename, boot=_boot(), pid=pid, start_ticks=_start_ticks(pid))


def is_alive(process: ProcessId) -> bool | None:
    """None for a process of another machine."""
    if process["host"] != os.uname().nodename:
        return None
    return process["boot"] == _boot() and _start_ticks(process["pid"]) == process["start_ticks"] > 0


@cache
def _boot() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _start_ticks(pid: int) -> int:
    """Ticks since boot, which a step of the wall clock does not move; 0 if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return 0
    return int(fields[19]) if fields and fields[0] not in b"ZX" else 0


def age_seconds() -> float:
    """How long this process has existed, its interpreter's start-up included."""
    born = _start_ticks(os.getpid()) / os.sysconf("SC_CLK_TCK")
    return max(0, time.clock_gettime(time.CLOCK_BOOTTIME) - born)
