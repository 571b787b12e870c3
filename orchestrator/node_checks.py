"""The devices of this machine, and whether they are the ones that the protocol describes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..estimate.gpus import find_gpu
from ..monitors.devices.base import Device, SourceSpec
from ..monitors.devices.host import available_mib
from ..protocols.counts import counted
from ..protocols.errors import Problem
from ..protocols.planning.plan import Plan
from ..protocols.schema import Protocol
from ..protocols.vendors import Vendor
from ..slurm.job_environment import granted_memory_mib
from ..slurm.site import Site, is_noexec, scratch_root

_HOST_TOLERANCE = 0.05  # the kernel keeps some of a node's nominal memory


def source_spec(protocol: Protocol, simulated_in: Path | None = None) -> SourceSpec:
    capacity_mib = protocol.device_capacity_mib
    if simulated_in:
        count, folder = protocol.gpus_per_node, str(simulated_in)
        return SourceSpec(kind="simulated", capacity_mib=capacity_mib, count=count, folder=folder)
    return SourceSpec(kind=protocol.device, capacity_mib=capacity_mib)


def scratch_problems(protocol: Protocol, site: Site) -> Iterator[Problem]:
    """Refuse a scratch folder that allows no programs, if a trial or the trainer runs any there."""
    compiles = protocol.vendor.is_gpu and protocol.framework.compiles_gpu_code
    if (protocol.script or compiles) and is_noexec(root := scratch_root(site)):
        cause = "is mounted noexec, so the trainer could not load what it compiles there."
        fix = "set scratch_root in the site file to a node-local folder that allows programs."
        yield Problem(str(root), cause, fix)


def granted_host_mib() -> float:
    return granted_memory_mib() or available_mib()


def node_problems(
    plan: Plan, devices: list[Device], node: str = "", host_mib: float | None = None
) -> Iterator[Problem]:
    """Compare a node with the protocol. Its name and host memory are by default this machine's."""
    protocol, node = plan.protocol, node or os.uname().nodename
    if protocol.vendor.is_gpu:
        yield from dict.fromkeys(_gpu_problems(plan, node, devices))
    needed = protocol.host_memory_mib or 0
    if protocol.device == "host":
        needed = max(needed, protocol.device_capacity_mib)
    if (granted := host_mib or granted_host_mib()) < needed * (1 - _HOST_TOLERANCE):
        cause = f"has {granted:,.0f} MiB of host memory for us, but the protocol needs {needed:,}."
        fix = "use a larger node, check the site's memory_request, or state less in the protocol."
        yield Problem(node, cause, fix)


def mig_problems(devices: list[Device]) -> Iterator[Problem]:
    for gpu in devices:
        if gpu["mig"]:
            cause = "is in MIG mode, and only whole GPUs can be measured."
            yield Problem(gpu["uuid"], cause, "ask for a GPU without MIG.")


def _gpu_problems(plan: Plan, node: str, gpus: list[Device]) -> Iterator[Problem]:
    protocol, vendor = plan.protocol, plan.protocol.vendor
    if len(gpus) < protocol.gpus_per_node:
        each = f", or {protocol.gpus_per_node} a node" if protocol.allocation_nodes > 1 else ""
        shown = counted(len(gpus), "GPU")
        cause = f"shows {shown}, but allocation_gpus is {protocol.allocation_gpus}{each}."
        fix = f"check {vendor.visibility_variable}, or gpu_request in the site file."
        yield Problem(node, cause, fix)
    fix = "choose the GPU with constraint or gpu_type in the site file, or state this one's {}."
    for gpu in gpus:
        yield from mig_problems([gpu])
        for name in {row.accelerator for row in plan.configurations.values()}:
            if name and not _is_model(gpu, name, vendor):
                cause = f"has {gpu['name']}, but the protocol is for {name}."
                yield Problem(node, cause, fix.format("name as the protocol's accelerator"))
        found_mib, stated_mib = gpu["capacity_mib"], protocol.device_capacity_mib
        if abs(found_mib - stated_mib) > vendor.capacity_tolerance * stated_mib:
            cause = f"has GPUs of {found_mib:,.0f} MiB, but the protocol is for {stated_mib:,}."
            yield Problem(node, cause, fix.format("size as device_capacity_mib"))


def _is_model(gpu: Device, name: str, vendor: Vendor) -> bool:
    own_names = [gpu["name"], *gpu["name"].split("/")]  # such as MI250X/MI250
    models = {_gpu_model(own, vendor) for own in own_names}
    # A short name, such as H100, stands for every board of that GPU.
    is_short = not re.search("sxm|pcie", name.lower()) and find_gpu(name) is not None
    if is_short and find_gpu(name) in map(find_gpu, [gpu["name"], gpu["name"].removesuffix(" VF")]):
        return True
    return name == vendor.generic_name or _gpu_model(name, vendor) in models


def _gpu_model(name: str, vendor: Vendor) -> str:
    return re.sub("|".join([*vendor.brand_words, "[^a-z0-9]"]), "", name.lower())
