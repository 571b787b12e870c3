"""Loaded by verl into each of its processes, through VERL_USE_EXTERNAL_MODULES.

It adds what verl does not record, and keeps the run to itself. It wraps private names:
where one is gone, a note says what is lost and the run goes on.
"""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from rlvram_evidence import check_gpu_uuids
from rlvram_patches import Patches, call_first
from rlvram_verl.allocator import trace_allocator
from rlvram_verl.nodes import lead_nodes
from rlvram_verl.privacy import keep_private
from rlvram_verl.rocm import let_servers_choose_gpus
from rlvram_verl.script import apply_to_script
from rlvram_verl_stages import enter_stage, follow_stages


def check_gpus_before_ray_starts(ray: ModuleType) -> None:
    def start(*_: Any, **__: Any) -> None:
        enter_stage("initializing")
        check_gpu_uuids()

    call_first(ray, "init", start)


def ignore_trl(monkey_patch: Any) -> None:
    """If trl is installed, verl imports a critic's class from it, which trl has since dropped."""
    monkey_patch.is_trl_available = lambda: False


def install() -> None:
    on_cpu = os.environ.get("VERL_PLATFORM") == "rlvram_cpu"
    cpu = importlib.import_module("rlvram_verl.cpu") if on_cpu else None
    patches = Patches()
    sys.meta_path.insert(0, patches)
    if cpu:
        loss = "a critic cannot load on a CPU"
        patches.add("verl.utils.model", cpu.load_critic_without_flash_attention, loss)
    if cpu and os.environ.get("RLVRAM_SYNCS_ALL_WEIGHTS"):
        loss = "vLLM cannot take new weights on a CPU"
        patches.add("vllm.model_executor.layers.utils", cpu.keep_weights_replaceable, loss)
    keep_private(patches)
    if "RLVRAM_RAY_NODES" in os.environ:  # first, so that it sees the options that Ray gets
        patches.add("ray", lead_nodes, "no other node can join", import_now=True)
    patches.add("ray", check_gpus_before_ray_starts, "the GPUs' identities are not checked")
    let_servers_choose_gpus(patches)
    apply_to_script(patches)
    follow_stages(patches)
    patches.add("verl.models.transformers.monkey_patch", ignore_trl, "a newer trl may break verl")
    if os.environ.get("RLVRAM_ALLOCATOR_TRACE"):
        for module_name in ("verl.workers.engine_workers", "verl.workers.fsdp_workers"):
            patches.add(module_name, trace_allocator, "there is no allocator trace")


install()
