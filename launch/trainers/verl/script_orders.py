"""All that the hook changes in a user's script. launch/payload/rlvram_verl/script.py obeys it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....protocols.schema import Protocol
from ....protocols.vendors import rivals_of
from ....protocols.verl import keys
from ....protocols.verl.keys import COLUMN_KEYS, RAY_INIT, ROLLOUT
from ....protocols.verl.overrides import Overrides, spell
from ....protocols.verl.scripts.columns import RUN_COLUMNS, column_settings, rival_settings
from ....results.store.records import SETTINGS
from ...environment import PAYLOAD
from ...trainer import RunContext
from . import cpu
from .command import ray_resources
from .variables import HOOK, HOOK_VARIABLE, UNSET

# The user's checkpoints, dumps and trackers, and whatever lets a step skip its work.
_TURNED_OFF: dict[str, object] = {
    **dict.fromkeys(
        (
            *("trainer.resume_from_path", "trainer.default_hdfs_dir", "trainer.rollout_data_dir"),
            *("trainer.validation_data_dir", "trainer.checkpoint_callback_class"),
            *(f"{ROLLOUT}.trace.backend", "global_profiler.steps", "ray_kwargs.timeline_json_file"),
        )
    ),
    **dict.fromkeys(
        (
            *("trainer.val_only", "trainer.del_local_ckpt_after_load", f"{ROLLOUT}.skip_rollout"),
            *(f"{ROLLOUT}.skip.enable", f"{ROLLOUT}.prometheus.enable", "skip.rollout.enable"),
            *("skip.rollout_tq.enable", "skip.async_rollout.enable"),
        ),
        False,
    ),
    "trainer.critic_warmup": 0,
}
_OTHER_SEEDS = (
    *(keys.ROLLOUT_SEED, keys.ROLLOUT_SEED_BEFORE_0_9),
    *("critic.data_loader_seed", "critic.fsdp.seed", "critic.model.fsdp_config.seed"),
)


def script_orders(
    protocol: Protocol, run: RunContext, model: Path | None, variables: Mapping[str, str]
) -> dict[str, Any]:
    """`variables` are those that the script may not change."""
    row = run.configuration
    always = column_settings(row, protocol.allocation_nodes) | _run_settings(run)
    if model:
        always[COLUMN_KEYS["model_id"][0]] = str(model)
    where_set = _TURNED_OFF | dict.fromkeys(_OTHER_SEEDS, run.seed) | rival_settings(row)
    ray = {"address": "local", "include_dashboard": False, "_temp_dir": str(run.scratch)}
    if protocol.device == "host":
        for_cpu = cpu.settings(row, protocol.allocation_nodes) | cpu.CRITIC_SETTINGS
        ray["num_gpus"] = for_cpu.pop(f"+{RAY_INIT}.num_gpus")
        always |= {key.lstrip("+"): value for key, value in for_cpu.items()}
    replaced = Overrides(protocol.verl_overrides).keys

    def spelled(settings: Mapping[str, object]) -> dict[str, list[object]]:
        return {k: [value, spell(value)] for k, value in settings.items() if k not in replaced}

    return {
        "always": spelled(always),
        "where_set": spelled(where_set),
        "before_0_9": spelled({keys.ROLLOUT_SEED_BEFORE_0_9: run.seed}),
        "overrides": [
            *map(_forced, protocol.verl_overrides),
            f"hydra.run.dir={spell(str(run.scratch / 'hydra'))}",
        ],
        "ray": ray,
        "ray_defaults": ray_resources(protocol, row),
        "variables": {name: value for name, value in variables.items() if name != HOOK_VARIABLE},
        "lists": {"PYTHONPATH": [str(PAYLOAD), os.pathsep], HOOK_VARIABLE: [HOOK, ","]},
        # The script's other variables for Ray and the allocator are its own choice.
        "unset": ["RAY_ADDRESS", *(n for n in UNSET if "*" not in n and n not in variables)],
        "rivals": rivals_of(variables),
        "record": str(run.evidence / SETTINGS),
    }


def _run_settings(run: RunContext) -> dict[str, object]:
    row = run.configuration
    return {
        **{COLUMN_KEYS[name][0]: getattr(row, name) for name in RUN_COLUMNS},
        **dict.fromkeys(keys.SEEDS, run.seed),
        "trainer.total_epochs": row.total_training_steps,  # enough, however few the prompts
        "trainer.logger": ("console", "file"),
        "trainer.default_local_dir": str(run.work),
    }


def _forced(override: str) -> str:
    """Hydra refuses `+` for a key that the script has added already."""
    return f"++{override.lstrip('+')}" if override.startswith("+") else override
