"""Loaded by verl into each of its processes, through VERL_USE_EXTERNAL_MODULES.

In a trial, startup/sitecustomize.py has installed the patches already. Only the CPU platform must
wait until here, since it imports verl.
"""

import os

from rlvram_verl.install import install

patches = install()
if os.environ.get("VERL_PLATFORM") == "rlvram_cpu":
    from rlvram_verl import cpu

    loss = "a critic cannot load on a CPU"
    patches.add("verl.utils.model", cpu.load_critic_without_flash_attention, loss)
    if os.environ.get("RLVRAM_SYNCS_ALL_WEIGHTS"):
        loss = "vLLM cannot take new weights on a CPU"
        patches.add("vllm.model_executor.layers.utils", cpu.keep_weights_replaceable, loss)
