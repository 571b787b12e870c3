"""What a row changes in a user's script, and the orders that make verl's hook apply it."""

from collections.abc import Collection, Iterator
from typing import Any

from ....protocols.configuration import OWN_WORKLOAD, Configuration, Row, ScriptChanges
from ....protocols.errors import InputError, Problem
from ....protocols.probing.stages import OFFLOAD_COLUMNS, RESTART_COLUMNS, SPLIT_COLUMNS
from ....protocols.reading.field_types import parse_flag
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
from ..settings.values import parse_count
from ..split_loss import LOSS_KEYS
from ..stage_keys import CRITIC_SECTIONS, STAGE_COLUMNS, STAGE_KEYS, STAGE_SWITCHES, UNLISTED_KEYS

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
# A start-up that probes tells its rule the values of these.
_PROBED_COLUMNS = dict.fromkeys(
    (
        *(column for columns in SPLIT_COLUMNS.values() for column in columns),
        *(*OFFLOAD_COLUMNS, *RESTART_COLUMNS),
        *("max_prompt_length", "max_response_length", "max_model_len"),
    )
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


def parse_stage_value(column: str, cell: Any) -> bool | int:
    """The value of one of STAGE_COLUMNS. Raises ValueError."""
    return parse_flag(cell) if column in STAGE_SWITCHES else parse_count(cell)


def row_columns(row: Row) -> dict[str, Any]:
    """All of a row's columns. Raises InputError for a bad value in one of STAGE_COLUMNS.

    Those are checked only here, when they are used: a stored table may hold notes under such a
    name, and it must still load.
    """
    columns = dict(vars(row))
    for column, cell in (row.model_extra or {}).items():
        if column in STAGE_COLUMNS and cell is not None:
            try:
                columns[column] = parse_stage_value(column, cell)
            except ValueError as error:
                place = f"configuration {row.configuration_id}, {column}"
                fix = f"it {error}; if the column is a note, rename it."
                raise InputError(Problem(place, f"is {str(cell)[:80]!r}.", fix)) from None
    return columns


def given_values(row: Row) -> dict[str, Any]:
    """The columns that the row changes, as verl's values. RUN_COLUMNS and GPUs are apart."""
    columns = row_columns(row)
    values = {name: columns.get(name) for name in SCRIPT_COLUMN_KEYS if name not in RUN_COLUMNS}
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


def column_orders(
    row: Row, nodes: int, replaced: Collection[str], baseline: Row | None = None
) -> dict[str, Any]:
    """The orders from which launch/payload/rlvram_verl/columns.py chooses the row's keys.

    They cover every engine and release, since only the running script shows which it uses. The
    hook leaves the keys in `replaced` alone. A start-up that probes compares with `baseline`, and
    by default with the script as it is.
    """
    values, held = given_values(row), given_values(baseline) if baseline else {}
    named = [name for name in values | held | _PROBED_COLUMNS if name not in STAGE_COLUMNS]

    def of_column(column: str, value: Any) -> dict[str, Any]:
        return {
            "value": value,
            "is_off": is_off(column, value),
            "rivals": rival_keys(column, value),
            "global_key": (column in SETTINGS and SETTINGS[column].key_for_all_gpus) or None,
            "ignored_by": _ignored_by(column),
        }

    def of_engine(engine: Engine) -> dict[str, Any]:
        return {
            "keys": {column: engine.keys(column) for column in named},
            "parallel": [*engine.model_parallel, *engine.keys(SEQUENCE_PARALLEL)],
        }

    return {
        "columns": {column: of_column(column, value) for column, value in values.items()},
        "baseline": {column: of_column(column, value) for column, value in held.items()},
        "probed": {
            column: {
                "stronger": SETTINGS[column].overriding_keys if column in SETTINGS else [],
                "ignored_by": _ignored_by(column),
            }
            for column in _PROBED_COLUMNS
        },
        "stage_keys": STAGE_KEYS,
        "unlisted_keys": UNLISTED_KEYS,
        "critic_sections": CRITIC_SECTIONS,
        "loss_keys": LOSS_KEYS,
        "engines": {strategy: of_engine(engine) for strategy, engine in ENGINES.items()},
        "other_engine": of_engine(OTHER_ENGINE),
        "gpus": node_settings(row.gpu_count, nodes),
        "pools": list(POOLS.values()),
        "steps": row.total_training_steps,
        "samples_key": SAMPLES_KEY,
        "samples_of_a_step": _SAMPLES_OF_A_STEP,
        "replaced": sorted(replaced),
    }


def _ignored_by(column: str) -> list[str]:
    return [rollout for rollout, columns in IGNORED_BY_ROLLOUT.items() if column in columns]
