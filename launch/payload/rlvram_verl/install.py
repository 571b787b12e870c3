"""Install the hook: it adds what verl does not record, and keeps the run to itself.

The patches wrap private names. If a release lacks one, a note says what is lost and the run goes
on, unless a label or a user's files depend on it. No patch imports its module ahead of time.
"""

import functools
import json
import os
import sys
from typing import Any

from rlvram_evidence import check_gpu_uuids
from rlvram_patches import Patches, call_first

from rlvram_verl.allocator import trace_allocator
from rlvram_verl.nodes import lead_nodes
from rlvram_verl.privacy import keep_private
from rlvram_verl.rocm import let_servers_choose_gpus
from rlvram_verl.script import apply_to_script
from rlvram_verl.stages import add_to_metrics, enter_stage, follow_stages


def before_ray_starts(*_: Any, **__: Any) -> None:
    enter_stage("initializing")
    check_gpu_uuids()


def ignore_trl(monkey_patch: Any) -> None:
    """Hide trl from verl, which would import a critic's class that trl has since dropped."""
    monkey_patch.is_trl_available = lambda: False


@functools.cache
def install() -> Patches:
    patches = Patches()
    sys.meta_path.insert(0, patches)
    keep_private(patches)
    if "RLVRAM_RAY_NODES" in os.environ:  # first, so that it sees the options that Ray gets
        patches.add("ray", lead_nodes, "no other node can join")
    loss = "the GPUs' identities are not checked"
    patches.add("ray", lambda ray: call_first(ray, "init", before_ray_starts), loss)
    let_servers_choose_gpus(patches)
    orders = json.loads(os.environ.get("RLVRAM_SCRIPT", "{}"))
    if orders:
        apply_to_script(patches, orders)
    follow_stages(patches)
    add_to_metrics(patches)  # after the script's patches, which then record the additions
    patches.add("verl.models.transformers.monkey_patch", ignore_trl, "a newer trl may break verl")
    if os.environ.get("RLVRAM_ALLOCATOR_TRACE"):
        for module_name in ("verl.workers.engine_workers", "verl.workers.fsdp_workers"):
            patches.add(module_name, trace_allocator, "there is no allocator trace")
    if "proof" in orders:  # last, so that a step is recorded before the proof follows it
        from rlvram_verl.probing.proof import prove_after_steps

        prove_after_steps(patches, orders)
    return patches
