"""What verl's two launchers share: the one with rlvram's command, and the one with a script."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ....frameworks.verl import cpu
from ....frameworks.verl.overrides import Overrides, override_problems
from ....frameworks.verl.releases import verl_release
from ....protocols.configuration import Row
from ....protocols.errors import Problem
from ....protocols.planning.plan import Plan
from ....protocols.reading.field_types import release_of
from ....protocols.schema import Protocol
from ....slurm.site import Site
from ...environment import environment_name
from ...trainer import RunContext
from ..framework import FrameworkTrainer
from .variables import NOT_FOR_SITES

JOIN_RAY = ["-m", "rlvram_verl.join_ray"]  # Python's arguments on each node but the head
# A socket's path must fit 107 bytes. Ray adds 64 to the run's scratch folder, whose name takes 16.
_LONGEST_SCRATCH_ROOT_BYTES = 27
# Ray only counts CPUs, but it waits for ever if it has fewer than verl reserves.
RAY_CPUS_PER_GPU, RAY_OTHER_CPUS = 3, 12
OBJECT_STORE_MIB = 8192  # it holds batches of tokens; Ray's default is 30% of the node


def ray_resources(protocol: Protocol, row: Row) -> dict[str, int]:
    """The CPUs and the object store of each node, as arguments of `ray.init`."""
    gpus = row.gpu_count // protocol.allocation_nodes
    cpus = max(protocol.cpus_per_task, RAY_CPUS_PER_GPU * gpus + RAY_OTHER_CPUS)
    store_mib = OBJECT_STORE_MIB
    if protocol.host_memory_mib:
        store_mib = min(store_mib, max(256, protocol.host_memory_mib // 10))
    return {"num_cpus": cpus, "object_store_memory": store_mib * 2**20}


def shared_binds(run: RunContext) -> list[Path]:
    """What a container must see of the campaign. Several nodes find each other through `work`."""
    return run.checkpoint_binds() if run.node.count == 1 else [run.campaign_folder]


def amd_stack_problems(versions: Mapping[str, str]) -> Iterator[Problem]:
    """Refuse releases that give a worker its GPU by ROCR_VISIBLE_DEVICES, which a run lacks."""
    if "verl" not in versions:
        return
    if not verl_release(versions["verl"]).can_use_chosen_amd_gpus:
        cause = "cannot start its workers on the AMD GPUs that rlvram chooses."
        yield Problem(f"verl {versions['verl']}", cause, "use verl 0.4 or newer.")
    if (ray := release_of(versions.get("ray", ""))) and ray < (2, 45):
        cause = "does not give each worker its own AMD GPU through HIP_VISIBLE_DEVICES."
        yield Problem(f"Ray {versions['ray']}", cause, "use Ray 2.45 or newer.")


class VerlBase(FrameworkTrainer):
    """The checks that hold for any run of verl."""

    peers_only_serve = True

    def __init__(self, plan: Plan, site: Site) -> None:
        self.on_cpu = plan.protocol.device == "host"
        if self.on_cpu and not (site.python or site.container or site.wrapper):
            site = site.model_copy(update={"python": str(cpu.PYTHON)})
        super().__init__(plan, site)
        self.given = Overrides(plan.protocol.verl_overrides)
        self.overrides_place = f"{plan.path}, verl_overrides"

    def plan_problems(self) -> list[Problem]:
        protocol = self.plan.protocol
        problems = list(override_problems(protocol.verl_overrides, self.overrides_place))
        nodes = protocol.allocation_nodes
        for row in self.plan.configurations.values():
            # verl gives each copy of vLLM either a part of one node, or whole nodes.
            size, on_a_node = row.rollout_tp_size or 1, row.gpu_count // nodes
            if nodes > 1 and on_a_node % size and size % on_a_node:
                cause = f"rollout_tp_size {size} does not suit {on_a_node} GPUs on each node."
                fix = f"use a divisor or a multiple of {on_a_node}."
                problems.append(Problem(f"configuration {row.configuration_id}", cause, fix))
        problems += super().plan_problems()
        for name in NOT_FOR_SITES:
            if name in self.site.environment:
                cause = "would break verl's runs or their evidence."
                problems.append(Problem(f"site file, environment.{name}", cause, "remove it."))
        if len(os.fsencode(self.site.scratch_root or "")) > _LONGEST_SCRATCH_ROOT_BYTES:
            cause = "is too long for Ray's sockets."
            fix = f"use a folder of at most {_LONGEST_SCRATCH_ROOT_BYTES} characters, such as /tmp."
            problems.append(Problem("site file, scratch_root", cause, fix))
        if self.on_cpu:
            problems += cpu.plan_problems(self.plan)
        return problems

    def missing_programs(self) -> list[Problem]:
        return cpu.unbuilt_problems(self.site.python) or super().missing_programs()

    def device_problems(self, versions: Mapping[str, str]) -> Iterator[Problem]:
        """Why packages of these versions cannot run on this machine's kind of device."""
        if self.on_cpu:
            yield from cpu.machine_problems(self.plan, environment_name(self.site), versions)
        elif self.plan.protocol.device == "amd":
            yield from amd_stack_problems(versions)
