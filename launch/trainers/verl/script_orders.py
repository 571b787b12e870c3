"""All that the hook changes in a user's script.

launch/payload/rlvram_verl/script.py obeys it, and chooses among the keys by the script's config.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....frameworks.verl import cpu
from ....frameworks.verl.keys import COLUMN_KEYS, RAY_INIT
from ....frameworks.verl.overrides import Overrides, spell
from ....frameworks.verl.scripts import trial_settings
from ....frameworks.verl.scripts.columns import RUN_COLUMNS, column_orders
from ....protocols.planning.pins import PACKAGE
from ....protocols.planning.plan import Plan
from ....protocols.schema import Search
from ....protocols.search.runs import Purpose
from ....protocols.vendors import rivals_of
from ....results.store.campaign import HEADER
from ....results.store.records import LAUNCH, METRICS, PROBE_ORDERS, PROBES, PROOF, SETTINGS
from ...environment import PAYLOAD, STARTUP
from ...trainer import RunContext
from .base import ray_resources
from .variables import HOOK, HOOK_VARIABLE

PROBING_RULE = PACKAGE / "protocols" / "probing"  # the hook loads it by its path


def script_orders(
    plan: Plan, run: RunContext, model: Path | None, variables: Mapping[str, str]
) -> dict[str, Any]:
    """The hook's orders for one run. `variables` are those that the script may not change."""
    protocol = plan.protocol
    row, nodes = run.configuration, protocol.allocation_nodes
    # These keep a trial short and private. Every release accepts their keys.
    settings: dict[str, object] = {
        **{COLUMN_KEYS[name][0]: getattr(row, name) for name in RUN_COLUMNS},
        "data.seed": run.seed,
        "trainer.total_epochs": row.total_training_steps,  # enough, however few the prompts
        "trainer.logger": ("console", "file"),
        "trainer.default_local_dir": str(run.work),
    }
    if model:
        settings[COLUMN_KEYS["model_id"][0]] = str(model)
    ray = {"address": "local", "include_dashboard": False, "_temp_dir": str(run.scratch)}
    if protocol.device == "host":
        for_cpu = cpu.settings(row, nodes) | cpu.CRITIC_SETTINGS
        ray["num_gpus"] = for_cpu.pop(f"+{RAY_INIT}.num_gpus")
        settings |= {key.lstrip("+"): value for key, value in for_cpu.items()}
    for value in (*settings.values(), str(run.scratch)):
        spell(value)  # it refuses a path that verl would expand
    replaced = Overrides(protocol.verl_overrides).keys
    fixed = {name: value for name, value in variables.items() if name != HOOK_VARIABLE}
    unset = [n for n in protocol.framework.unset_variables if "*" not in n and n not in variables]
    header = run.work.parents[1] / HEADER  # in `plan`, there is no campaign yet
    search = protocol.search
    baseline = plan.configurations.get(search.baseline or "") if search else None
    return {
        "campaign_started_at": header.stat().st_mtime if header.exists() else None,
        "columns": column_orders(row, nodes, replaced, baseline if run.probe_orders else None),
        "settings": settings,
        "seed": run.seed,
        "seeds": trial_settings.SEED_KEYS,
        "turned_off": trial_settings.TURNED_OFF,
        "outputs": str(run.scratch / "outputs"),
        "replaced": sorted(replaced),
        "overrides": list(map(forced, protocol.verl_overrides)),
        "ray": ray,
        "ray_defaults": ray_resources(protocol, row),
        "variables": fixed | trial_settings.FIXED_VARIABLES,
        "lists": {
            "PYTHONPATH": [f"{STARTUP}{os.pathsep}{PAYLOAD}", os.pathsep],
            HOOK_VARIABLE: [HOOK, ","],
        },
        # The script's other variables for Ray and the allocator are its own choice.
        "unset": [*trial_settings.UNSET_VARIABLES, *unset],
        "rivals": rivals_of(variables),
        "record": str(run.evidence / SETTINGS),
        "metrics": str(run.evidence / METRICS),
        **_search_orders(search, run),
    }


def _search_orders(search: Search | None, run: RunContext) -> dict[str, Any]:
    """What a search's run does beside its steps: `probe`, or `proof`, or neither."""
    if run.probe_orders:
        probe = {
            "orders": str(run.evidence / PROBE_ORDERS),
            "log": str(run.evidence / PROBES),
            "launch": str(run.evidence / LAUNCH),
            "rule": str(PROBING_RULE),
        }
        return {"probe": probe}
    if search and search.worst_case:
        proof = {
            "log": str(run.evidence / PROOF),
            "rule": str(PROBING_RULE),
            "validates_and_saves": run.purpose == Purpose.PROOF,
        }
        return {"proof": proof}
    return {}


def forced(override: str) -> str:
    """Turn `+key` into `++key`, since Hydra refuses to add a key that the script added already."""
    return f"++{override.lstrip('+')}" if override.startswith("+") else override
