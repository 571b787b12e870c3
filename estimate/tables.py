"""Build the cases of rlvram's own launch: from a table, a protocol, or options alone.

Throughout, `stated` holds columns that the user gave to rlvram, and `card` those of the GPU.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..frameworks.verl.keys import MICRO_BATCHES, SETTINGS
from ..frameworks.verl.launched import as_launched, stack_overrides
from ..frameworks.verl.overrides import Overrides
from ..frameworks.verl.release_keys import keys_of
from ..frameworks.verl.settings.reading import read_changes
from ..frameworks.verl.which_release import installed_here
from ..protocols.configuration import OWN_WORKLOAD, REQUIRED_SETTINGS, Configuration
from ..protocols.errors import InputError, Problem, map_or_refuse
from ..protocols.planning.configuration_rows import RawRow, build_configurations, table_rows
from ..protocols.planning.load import load_plan
from ..protocols.reading.field_types import parse_number
from ..protocols.reading.tables import read_table
from ..protocols.workloads import DEFAULT_WORKLOAD, WORKLOADS, canonical_workload
from .calibration.measurements import exported_nodes
from .launches import LENGTH_CAPS, cases_of, script_cases
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .unmodelled import modelled
from .unread_keys import column_objections

_NEEDED_COLUMNS = (
    "configuration_id",
    "model_id",
    "gpu_count",
    "actor_micro_batch",
    "vllm_gpu_memory_utilization",
)
_GPU_COLUMNS = {"accelerator", "device_capacity_mib", "margin_limit_mib"}


def table_columns(path: Path) -> Sequence[str]:
    return read_table(path, list(Configuration.model_fields)).columns


def table_cases(
    path: Path | None,
    overrides: Sequence[str],
    stated: Mapping[str, Any],
    find_model: ModelFinder,
    whole_batches: bool,
    card: Mapping[str, Any],
) -> list[Case]:
    """A case for each row of a table. With no table, the options and overrides are the one row."""
    changes, stack = modelled(
        read_changes(overrides, stated, installed_here()), Overrides(overrides).keys
    )
    given = {**changes, **stated, **card}
    if path:
        rows = _table_rows(path, given)
        own = (name for name in table_columns(path) if name not in Configuration.model_fields)
        stack = stack.objecting(*column_objections(own))
    else:
        row, notes = _single_row(given)
        rows, stack = [("settings", row)], stack.noting(*notes)

    def case_of(pair: tuple[RawRow, Configuration]) -> Case:
        (_, written), row = pair
        nodes = stack.nodes if stack.nodes > 1 else exported_nodes(row, str(path))
        [case] = cases_of([row], stack.model_copy(update={"nodes": nodes}), find_model)
        case = _in_its_release(case, written)
        is_open = whole_batches and "train_batch_size" not in written
        return _with_whole_batches(case) if is_open else case

    return map_or_refuse(case_of, zip(rows, build_configurations(rows), strict=True))


def _table_rows(path: Path, given: Mapping[str, Any]) -> list[RawRow]:
    """Read a table. A missing column takes its published value, but a blank cell is refused."""
    present = table_columns(path)
    required = [*_NEEDED_COLUMNS, *(column for column in REQUIRED_SETTINGS if column in present)]
    rows = table_rows(path, [column for column in dict.fromkeys(required) if column not in given])
    return [(place, _changed(row, given)) for place, row in rows]


def _changed(row: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply changes to a row, and drop its columns that would contradict them."""
    implied = {"adaptation"} if "lora_rank" in changes else set()
    if "adaptation" in changes and "full" in str(changes["adaptation"]).lower():
        implied.add("lora_rank")
    if "accelerator" in changes:
        implied |= _GPU_COLUMNS
    if "device_capacity_mib" in changes:
        implied.add("margin_limit_mib")
    return {name: value for name, value in row.items() if name not in implied} | dict(changes)


def _single_row(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The row of the options, with notes on each default that had to give way to them."""
    if "gpu_count" not in given:
        fix = "give --model and --gpus, a table, or a launch script; see --help."
        raise InputError(Problem("gpu_count", "is missing.", fix))
    row, notes = {"configuration_id": "settings", **given}, []
    workload_id = canonical_workload(str(given.get("workload_id", "")).strip())
    workload = WORKLOADS.get(workload_id, WORKLOADS[DEFAULT_WORKLOAD])
    for mean, cap in LENGTH_CAPS.items():
        with suppress(ValueError):  # Configuration reports a bad value later
            tokens, usual = parse_number(given.get(mean, 0)), getattr(workload, cap)
            if cap not in given and tokens > usual:
                row[cap] = 2 * round(tokens)
                notes.append(
                    f"The usual {cap} of {usual:,} is below your mean, so it is taken as "
                    f"{row[cap]:,}. --{cap.replace('_', '-')} gives yours."
                )
    # The measured token lengths apply only at the default workload's own length limits.
    if any(cap in given for cap in LENGTH_CAPS.values()):
        row.setdefault("workload_id", OWN_WORKLOAD)
    return row, notes


def _in_its_release(case: Case, written: Mapping[str, Any]) -> Case:
    """The measured defaults include CUDA graphs and LoRA, which an older release may not take."""
    row, stack = case.row, case.stack
    if row.lora_rank and SETTINGS["lora_rank"].key not in keys_of(case.verl_version):
        stack = stack.objecting(f"verl {case.verl_version} has no LoRA. Fix: set lora_rank to 0.")
    needs_eager = case.release.refuses_graphs_with_free_cache and row.free_cache_engine
    if needs_eager and "enforce_eager" not in written:
        case = case.with_columns(enforce_eager=True)
        stack = stack.noting("enforce_eager is taken as on, which is this release's default.")
    return replace(case, stack=stack)


def _with_whole_batches(case: Case) -> Case:
    """Round a batch size that the user left to us up to one that verl can split."""
    row = case.row
    sizes = [] if row.use_dynamic_bsz else [getattr(row, column) for column in MICRO_BATCHES]
    sequences = math.lcm(
        row.gpu_count, math.lcm(*sizes) * row.gpu_count // row.sequence_parallel_size
    )
    unit = sequences // math.gcd(sequences, row.rollout_n)
    if (prompts := math.ceil(row.train_batch_size / unit) * unit) == row.train_batch_size:
        return case
    note = (
        f"The usual batch of {row.train_batch_size} prompts does not split into these GPUs and "
        f"micro batches, so it is taken as {prompts:,}. --batch-size gives yours."
    )
    samples = prompts * row.total_training_steps
    larger = case.with_columns(train_batch_size=prompts, train_max_samples=samples)
    return replace(larger, stack=case.stack.noting(note))


def protocol_cases(
    source: Path,
    overrides: Sequence[str],
    stated: Mapping[str, Any],
    find_model: ModelFinder,
    card: Mapping[str, Any],
) -> list[Case]:
    plan, settings = load_plan(source), {**stated, **card}
    if not plan.protocol.framework.is_modelled:
        cause = f"runs the trainer {plan.protocol.trainer_name}, and only verl is modelled."
        raise InputError(Problem(str(source), cause, "run it to find out."))
    if plan.protocol.script:
        if "accelerator" in settings:  # the protocol's capacity and limit are another GPU's
            settings = dict.fromkeys(_GPU_COLUMNS) | settings
        return script_cases(plan, find_model, overrides, settings)
    words = [
        *stack_overrides(plan.protocol.verl_overrides, plan.protocol.allocation_nodes),
        *overrides,
    ]
    changes, stack = modelled(read_changes(words, stated, installed_here()), Overrides(words).keys)
    rows = []
    given = Overrides(plan.protocol.verl_overrides)
    for planned in plan.complete_rows:
        row = as_launched(planned, given)
        beside = plan.path.parent / str(row.model_id)
        local = {"model_id": str(beside)} if (beside / "config.json").is_file() else {}
        rows.append((str(source), _changed(row.model_dump(), {**local, **changes, **settings})))
    return cases_of(build_configurations(rows), stack, find_model, plan.protocol.model_revision)
