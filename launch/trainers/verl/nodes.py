"""What a verl run on several nodes adds. The payload's side is rlvram_verl/nodes.py."""

import os
from collections.abc import Iterator
from pathlib import Path

from ....protocols.errors import Problem
from ....protocols.planning.plan import Plan
from ...trainer import RunContext

JOIN_RAY = ["-m", "rlvram_verl.join_ray"]


def shared_binds(run: RunContext) -> list[Path]:
    """The nodes meet in `work`, which does not exist yet, so a container gets the campaign."""
    if run.node.count == 1:
        return run.checkpoint_binds()
    return [Path(os.path.commonpath([run.evidence, run.work]))]


def replica_problems(plan: Plan) -> Iterator[Problem]:
    """verl gives a copy of vLLM a part of one node, or whole nodes."""
    for row in plan.configurations.values():
        size, on_a_node = row.rollout_tp_size or 1, row.gpu_count // plan.protocol.allocation_nodes
        if plan.protocol.allocation_nodes > 1 and on_a_node % size and size % on_a_node:
            cause = f"rollout_tp_size {size} does not suit {on_a_node} GPUs on each node."
            fix = f"use a divisor or a multiple of {on_a_node}."
            yield Problem(f"configuration {row.configuration_id}", cause, fix)
