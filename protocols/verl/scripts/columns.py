"""What a row changes in a user's script. In such a row, a column that is not given is None."""

from collections.abc import Iterator
from typing import Any

from ...configuration import OWN_WORKLOAD, Configuration
from ...errors import Problem
from ..batch_rules import MICRO_BATCHES
from ..keys import ADVANTAGE, COLUMN_ALIASES, COLUMN_KEYS, ROLLOUT, USE_V1, VLLM
from ..launched import node_settings

# These make a run short and keep it to itself. They apply even where the row does not give them.
RUN_COLUMNS = ("total_training_steps", "save_freq", "test_freq", "val_before_train", "resume_mode")
_ALWAYS_KNOWN = (*RUN_COLUMNS, "allocator_trace_enabled", "allocator_trace_sync")
# Where a script sets one of these, it wins over the column's own key.
_RIVAL_KEYS = {
    **{c: key for c, keys in COLUMN_ALIASES.items() for key in keys if key.startswith(VLLM)},
    "enforce_eager": f"{VLLM}.enforce_eager",
    "max_prompt_length": f"{ROLLOUT}.prompt_length",
    "max_response_length": f"{ROLLOUT}.response_length",
    "sequence_parallel_size": COLUMN_ALIASES["sequence_parallel_size"][0],
}


def without_defaults(row: Configuration, written: dict[str, Any]) -> Configuration:
    """The row with only the columns that were written, and those that every run needs."""
    kept = {name for name, value in written.items() if value is not None} | {*_ALWAYS_KNOWN}
    if "lora_rank" in kept or row.adaptation == "full":
        kept |= {"lora_rank", "adaptation"}
    blanks: dict[str, Any] = dict.fromkeys(Configuration.model_fields.keys() - kept)
    if "workload_id" in blanks:
        blanks["workload_id"] = OWN_WORKLOAD
    return row.model_copy(update=blanks)


def script_row_problems(row: Configuration) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    if row.workload_id != OWN_WORKLOAD:
        cause = f"has workload_id {row.workload_id}, but a script brings its own data."
        yield Problem(place, cause, "leave the column out; workload_name can name the data.")
    if row.adaptation == "lora" and row.lora_rank is None:
        yield Problem(place, "has adaptation lora with no rank.", "give lora_rank.")


def column_settings(row: Configuration, nodes: int = 1) -> dict[str, object]:
    """The given columns by Hydra key, apart from RUN_COLUMNS."""
    settings: dict[str, object] = {
        key: value
        for name, keys in COLUMN_KEYS.items()
        if name not in RUN_COLUMNS and (value := getattr(row, name)) is not None
        for key in keys
    }
    if row.algorithm:
        settings[ADVANTAGE] = "gae" if row.algorithm == "ppo" else "grpo"
    return settings | node_settings(row, nodes)


def rival_settings(row: Configuration) -> dict[str, object]:
    """Other spellings of the given columns, to replace only where the script has them."""
    given = {name for name, value in vars(row).items() if value is not None}
    settings = {key: getattr(row, name) for name, key in _RIVAL_KEYS.items() if name in given}
    # verl refuses a micro batch for all the GPUs beside one for each.
    settings |= {COLUMN_ALIASES[name][0]: None for name in MICRO_BATCHES if name in given}
    if row.verl_trainer:
        settings[USE_V1] = row.verl_trainer == "v1"
    return settings
