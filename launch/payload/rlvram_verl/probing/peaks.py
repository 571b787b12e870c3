"""Measure the peak memory of a piece of work, as rlvram's sampler would count it. Needs no verl.

Each worker measures itself with a `Meter`, and `fullest` joins their readings.
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

MIB = 2**20
_POLL_SECONDS = 0.05
_MOST_READINGS = 5
_RUN_VARIABLE = b"RLVRAM_EVENTS="  # every process of a run inherits it, or descends from one


class Reading(NamedTuple):
    """One worker's memory during a piece of work, and after it with its cache emptied."""

    device: str  # workers on a CPU share one: their node
    own_peak_mib: float
    own_resting_mib: float
    device_resting_mib: float  # 0 from the workers that leave the reading to another
    others_growth_mib: float  # how much more the rest of the device held at the peak than after it


def fullest(readings: Sequence[Reading]) -> dict[str, float]:
    """Give the peak and the resting memory of the fullest device, and the largest worker's peak."""
    peaks: dict[str, float] = {}
    for each in readings:
        growth = each.own_peak_mib - each.own_resting_mib + each.others_growth_mib
        peaks[each.device] = peaks.get(each.device, 0) + each.device_resting_mib + growth
    return {
        "peak_mib": round(max(peaks.values()), 1),
        "worker_peak_mib": round(max(each.own_peak_mib for each in readings), 1),
        "resting_mib": round(max(each.device_resting_mib for each in readings), 1),
    }


def empties_cache_before_waking(sync_source: str) -> bool:
    """Whether a worker's `update_weights` does. verl 0.8 wakes the engine beside torch's cache."""
    before, wakes, _ = sync_source.partition(".resume(")
    return bool(wakes) and "empty_cache(" in before


class Meter:
    """Measures from `start` to `stop`. A worker's own peak is exact; other processes are polled."""

    def __init__(self, memory: GpuMemory | HostMemory) -> None:
        self.memory = memory
        self._own_peak_mib = self._joint_peak_mib = self._others_mib = 0.0
        self._has_collected = self._keeps_cache = False
        self._stopping = threading.Event()
        self._poller: threading.Thread | None = None

    def start(self, polls_others: bool = False, keeps_cache: bool = False) -> None:
        """Forget all earlier work, but with `keeps_cache` not what torch still holds of it.

        Poll only while another process works, as it costs time.
        """
        if not self._has_collected:  # after that, each `stop` has done it
            self._collect()
        self._keeps_cache = keeps_cache
        self.memory.release(keeps_cache)
        self._own_peak_mib = self._joint_peak_mib = 0.0
        self._others_mib = self.memory.others_mib()
        self.memory.reset_peak()
        if polls_others:
            self._stopping.clear()
            self._poller = threading.Thread(target=self._poll, daemon=True)
            self._poller.start()
        elif isinstance(self.memory, HostMemory):
            gc.freeze()  # a full collection would take longer than a small model's stage

    def stop(self) -> Reading:
        memory = self.memory
        if self._poller:
            self._stopping.set()
            self._poller.join()
            self._poller = None
            self._end_interval()
        else:
            self._own_peak_mib = memory.own_peak_mib()
            self._joint_peak_mib = self._own_peak_mib + max(self._others_mib, memory.others_mib())
        self._collect()
        memory.release(self._keeps_cache)
        growth_mib = self._joint_peak_mib - self._own_peak_mib - memory.others_mib()
        own_mib, device_mib = memory.own_mib(), memory.device_mib()
        return Reading(memory.name, self._own_peak_mib, own_mib, device_mib, growth_mib)

    def _collect(self) -> None:
        gc.collect()
        gc.unfreeze()
        self._has_collected = True

    def _poll(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            self._end_interval()

    def _end_interval(self) -> None:
        """Add up only what was held at once: a weight sync ends before the KV cache wakes."""
        peak_mib = self.memory.own_peak_mib()
        self.memory.reset_peak()
        before_mib, self._others_mib = self._others_mib, self.memory.others_mib()
        self._own_peak_mib = max(self._own_peak_mib, peak_mib)
        self._joint_peak_mib = max(
            self._joint_peak_mib,
            peak_mib + min(before_mib, self._others_mib),
            self.memory.own_mib() + self._others_mib,
        )


class GpuMemory:
    """A worker's GPU: what torch has reserved there, and all that the device holds."""

    def __init__(self, module: Any, name: str) -> None:
        """`module` is torch.cuda, or its like for another accelerator."""
        self.module, self.name = module, name
        self.index = module.current_device()  # a new thread would start on the first GPU
        self.total_bytes = _nvml_total_bytes(module, self.index)

    def release(self, keeps_cache: bool) -> None:
        self.module.synchronize()
        if not keeps_cache:
            self.module.empty_cache()

    def reset_peak(self) -> None:
        self.module.reset_peak_memory_stats(self.index)

    def own_peak_mib(self) -> float:
        return float(self.module.max_memory_reserved(self.index) / MIB)

    def own_mib(self) -> float:
        return float(self.module.memory_reserved(self.index) / MIB)

    def device_mib(self) -> float:
        free, total = self.module.mem_get_info(self.index)
        return float((max(total, self.total_bytes) - free) / MIB)

    def others_mib(self) -> float:
        # Torch may grow or shrink between the readings, which must not count as another's memory.
        for _ in range(_MOST_READINGS):
            before, device_mib, after = self.own_mib(), self.device_mib(), self.own_mib()
            if before == after:
                break
        return device_mib - max(before, after)


def _nvml_total_bytes(module: Any, index: int) -> int:
    """Give NVML's total, or 0. Unlike CUDA's it has the driver's part, as the sampler's has."""
    with suppress(Exception):  # another vendor, a MIG instance, or no pynvml
        import pynvml

        pynvml.nvmlInit()
        uuid = f"GPU-{module.get_device_properties(index).uuid}"
        total = int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).total)
        if total < 1.1 * module.mem_get_info(index)[1]:
            return total
    return 0


class HostMemory:
    """A worker's resident memory on a CPU, and that of the run's whole process tree."""

    def __init__(self, name: str, worker_pids: Sequence[int] = ()) -> None:
        """`worker_pids` are those on this node. Only the first of them reads the tree."""
        self.name, self.worker_pids = name, list(worker_pids) or [os.getpid()]
        self.tree: set[int] = set()
        self._surveyed: set[int] = set()
        self._beside_counters_mib = 0.0

    def release(self, _keeps_cache: bool) -> None:  # torch has no cache on a CPU
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)
        if self.worker_pids[0] == os.getpid():
            self.tree = _run_processes() | set(self.worker_pids)

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def own_peak_mib(self) -> float:
        return _counters_mib(os.getpid(), "status")["VmHWM"]

    def own_mib(self) -> float:
        return _counters_mib(os.getpid(), "status")["VmRSS"]

    def others_mib(self) -> float:
        return _anonymous_mib(self.tree.difference(self.worker_pids))

    def device_mib(self) -> float:
        """Give the tree's memory. A survey is slow, so the counters carry the last one forward."""
        if self.tree != self._surveyed:
            self._surveyed = self.tree
            self._beside_counters_mib = _survey_mib(self.tree) - _anonymous_mib(self.tree)
        return self._beside_counters_mib + _anonymous_mib(self.tree)


def _anonymous_mib(pids: Iterable[int]) -> float:
    return sum(_counters_mib(pid, "status").get("RssAnon", 0) for pid in pids)


def _survey_mib(pids: Collection[int]) -> float:
    """Count each page once, but no less of a kind than one process maps, as TreeMemory does."""
    shares = [_counters_mib(pid, "smaps_rollup") for pid in pids]
    if not any("Pss_Anon" in share for share in shares):  # older kernels give only the sum
        return sum(share.get("Pss", 0) for share in shares)
    mapped = [_counters_mib(pid, "status") for pid in pids]
    return sum(
        max(
            sum(share.get(f"Pss_{kind}", 0) for share in shares),
            *(counters.get(f"Rss{kind}", 0) for counters in mapped),
        )
        for kind in ("Anon", "File", "Shmem")
    )


def _run_processes() -> set[int]:
    """Find this run's processes. Ray's workers overwrite their variables, so parents count too."""
    import psutil

    parents = {each.pid: each.info["ppid"] for each in psutil.process_iter(["ppid"])}
    pid, own = os.getpid(), None
    while pid in parents:  # the oldest ancestor's, since a worker's own may be the head node's
        own, pid = _run_of(pid) or own, parents[pid]
    members = {pid for pid in parents if own and _run_of(pid) == own}
    while children := {pid for pid in parents.keys() - members if parents[pid] in members}:
        members |= children
    return members


def _run_of(pid: int) -> bytes | None:
    variables = _read(f"/proc/{pid}/environ").split(b"\0")
    return next((each for each in variables if each.startswith(_RUN_VARIABLE)), None)


def _counters_mib(pid: int, file: str) -> dict[str, float]:
    found = re.findall(rb"\n(\w+):\s+(\d+) kB", _read(f"/proc/{pid}/{file}"))
    return {name.decode(): int(kib) / 1024 for name, kib in found}


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:  # the process has ended, or is another user's
        return b""
