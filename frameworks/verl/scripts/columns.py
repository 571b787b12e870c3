"""What a row changes in a user's script, and the orders that make verl's hook apply it."""

from collections.abc import Collection, Iterator
from typing import Any

from ....protocols.configuration import OWN_WORKLOAD, Configuration, Row, ScriptChanges
from ....protocols.errors import Problem
from ..batch_rules import release_problems
from ..keys import (
    ENGINES,
    IGNORED_BY_ROLLOUT,
    MINI_BATCH,
    OTHER_ENGINE,
    POOLS,
    SCRIPT_COLUMN_KEYS,
    SEQUENCE_PARALLEL,
    SETTINGS,
    Engine,
)
from ..launched import node_settings
from ..releases import verl_release

# These keep a run short, and away from the user's checkpoints. They apply even if not written.
RUN_COLUMNS = ("total_training_steps", "save_freq", "test_freq", "val_before_train", "resume_mode")
_ALWAYS_KNOWN = (*RUN_COLUMNS, "allocator_trace_enabled", "allocator_trace_sync")
# The fully asynchronous trainer counts samples, not steps. A step's samples are the product below.
SAMPLES_KEY = "rollout.total_rollout_steps"
_SAMPLES_OF_A_STEP = (
    MINI_BATCH,
    "async_training.require_batches",
    "async_training.trigger_parameter_sync_step",
)


def script_changes(row: Configuration, written: dict[str, Any]) -> ScriptChanges:
    """Keep the columns of a checked row that were written, and those that every run needs."""
    kept = {name for name, value in written.items() if value is not None} | {*_ALWAYS_KNOWN}
    if "lora_rank" in kept or row.adaptation == "full":
        kept |= {"lora_rank", "adaptation"}
    columns = {name: value if name in kept else None for name, value in vars(row).items()}
    columns["workload_id"] = columns["workload_id"] or OWN_WORKLOAD
    return ScriptChanges.model_construct(None, **columns).model_copy(update=row.model_extra)


def script_row_problems(row: Row) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    if row.workload_id != OWN_WORKLOAD:
        cause = f"has workload_id {row.workload_id}, but a script brings its own data."
        yield Problem(place, cause, "leave the column out; workload_name can name the data.")
    if row.adaptation == "lora" and row.lora_rank is None:
        yield Problem(place, "has adaptation lora with no rank.", "give lora_rank.")
    yield from release_problems(row, verl_release(row.verl_version))


def given_values(row: Row) -> dict[str, Any]:
    """The columns that the row changes, as verl's values. RUN_COLUMNS and GPUs are apart."""
    values = {name: getattr(row, name) for name in SCRIPT_COLUMN_KEYS if name not in RUN_COLUMNS}
    values["algorithm"] = "gae" if row.algorithm == "ppo" else row.algorithm
    values["verl_trainer"] = row.verl_trainer and row.verl_trainer == "v1"
    return {k: value for k, value in values.items() if value is not None and k != "gpu_count"}


def is_off(column: str, value: Any) -> bool:
    """Whether the value turns the feature off, so that it also holds in a verl that lacks it."""
    return value == 1 if column == SEQUENCE_PARALLEL else not value


def rival_keys(column: str, value: Any) -> dict[str, Any]:
    """The column's other keys, with the value that each must take if the script sets it."""
    if not (setting := SETTINGS.get(column)):
        return {}
    if setting.key_for_all_gpus:  # verl refuses this key beside the one for each GPU
        return {setting.key_for_all_gpus: None}
    return dict.fromkeys(setting.overriding_keys, value)


def column_orders(row: Row, nodes: int, replaced: Collection[str]) -> dict[str, Any]:
    """The orders from which launch/payload/rlvram_verl/columns.py chooses the row's keys.

    They cover every engine and release, since only the running script shows which it uses. The
    hook leaves the keys in `replaced` alone.
    """
    values = given_values(row)

    def of_engine(engine: Engine) -> dict[str, Any]:
        return {
            "keys": {column: engine.keys(column) for column in values},
            "parallel": [*engine.model_parallel, *engine.keys(SEQUENCE_PARALLEL)],
        }

    return {
        "columns": {
            column: {
                "value": value,
                "is_off": is_off(column, value),
                "rivals": rival_keys(column, value),
                "global_key": (column in SETTINGS and SETTINGS[column].key_for_all_gpus) or None,
                "ignored_by": [
                    name for name in IGNORED_BY_ROLLOUT if column in IGNORED_BY_ROLLOUT[name]
                ],
            }
            for column, value in values.items()
        },
        "engines": {strategy: of_engine(engine) for strategy, engine in ENGINES.items()},
        "other_engine": of_engine(OTHER_ENGINE),
        "gpus": node_settings(row.gpu_count, nodes),
        "pools": list(POOLS.values()),
        "steps": row.total_training_steps,
        "samples_key": SAMPLES_KEY,
        "samples_of_a_step": _SAMPLES_OF_A_STEP,
        "replaced": sorted(replaced),
    }
