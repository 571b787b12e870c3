"""The page cache in the memory of a GPU that is a NUMA node, as a GH200 or GB200 can be.

The driver reports every page of such a node as used unless it is free. So the files that anyone
has read count as GPU memory, although the kernel can drop them.
"""

import math
import re
from pathlib import Path
from typing import Any

import pynvml

from ..process_tree import read_kernel_file
from .amd_sysfs import sysfs_root
from .base import MIB


def numa_meminfo(handle: Any) -> Path | None:
    """The kernel's account of this GPU's memory. None for a GPU that is no NUMA node."""
    try:
        number = pynvml.nvmlDeviceGetNumaNodeId(handle)
    except pynvml.NVMLError:
        return None
    total_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total / MIB
    meminfo = sysfs_root() / f"devices/system/node/node{number}/meminfo"
    # A node of another size is not this GPU's memory, and its cache must not be taken off.
    is_the_gpus = math.isclose(_sum_mib(meminfo, b"MemTotal"), total_mib, rel_tol=0.05)
    return meminfo if is_the_gpus else None


def page_cache_mib(meminfo: Path) -> float:
    """Shared memory and locked pages are not counted, since the kernel cannot drop them."""
    return _sum_mib(meminfo, rb"(?:Active|Inactive)\(file\)")


def _sum_mib(meminfo: Path, names: bytes) -> float:
    sizes_kib = re.findall(rb" %b: +(\d+) kB" % names, read_kernel_file(str(meminfo)))
    return sum(map(int, sizes_kib)) / 1024
