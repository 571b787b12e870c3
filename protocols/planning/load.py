"""Load a protocol from its file or its shipped name, check it, and return its plan."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import timing
from ..configuration import Row
from ..counts import counted
from ..errors import InputError, Problem, nearest, refuse
from ..hashing import sha256_of_bytes
from ..kept_secrets import revealed
from ..reading.documents import MAX_DEPTH, parse_document
from ..reading.encoding import expand_home, read_bytes
from ..reading.validation import validate
from ..schema import MAX_GPUS_PER_NODE, Protocol
from ..secrets import is_secret
from ..trainers import FRAMEWORKS, framework_named
from ..workloads import WORKLOADS
from .configuration_rows import build_configurations, inline_rows, table_rows, unknown_settings
from .format_1 import stated
from .plan import DEFAULT_INTERVAL_MS, Plan, check_claim_limit, count_open_slots, plan_claims
from .search_space import search_problems

SHIPPED = Path(__file__).parents[1] / "shipped"


def shipped_protocols() -> dict[str, Path]:
    paths = sorted(SHIPPED.iterdir())
    return {path.stem: path for path in paths if path.suffix in (".json", ".yaml")}


def parse_protocol(content: bytes, path: Path, is_stored: bool = False) -> Protocol:
    return validate(Protocol, parse_document(content, path, is_stored=is_stored), str(path))


def load_plan(protocol: str | Path) -> Plan:
    path, shipped = expand_home(protocol).absolute(), shipped_protocols()
    if str(protocol) in shipped and not path.is_file():
        path = shipped[str(protocol)]
    elif not path.exists():
        fix = f"give a JSON or YAML file, or one of {', '.join(shipped)}."
        raise InputError(Problem(str(protocol), "is no file and no shipped protocol.", fix))
    return plan_from_content(read_bytes(path), path)


def plan_from_document(document: Mapping[str, Any], path: Path) -> Plan:
    """Check a protocol that is to be stored at `path`. The plan's `content` is the file's JSON."""
    given = {key: value for key, value in document.items() if value not in (None, {})}
    text = json.dumps(given, indent=2, ensure_ascii=False) + "\n"
    # A file name that is not UTF-8 holds surrogates, which this writes as JSON's own escapes.
    return plan_from_content(text.encode(errors="backslashreplace"), path)


def plan_from_content(content: bytes, path: Path) -> Plan:
    """The plan of a protocol that is, or will be, stored at `path`."""
    protocol = revealed(parse_protocol(content, path), path.parent)
    refuse(_allocation_problems(protocol))
    warnings: list[str] = []
    rows = _apply_device(protocol, _configurations(protocol, path), warnings)
    problems = [*_protocol_problems(protocol), *search_problems(protocol, rows)]
    problems += [*_no_effect_problems(protocol, rows), *_secret_column_problems(rows)]
    problems += [problem for row in rows for problem in _row_problems(protocol, row)]
    nodes = protocol.allocation_nodes
    if any(row.gpu_count > protocol.allocation_gpus or row.gpu_count % nodes for row in rows):
        raise InputError(*problems)
    try:
        claims = plan_claims(protocol, rows)
    except InputError as error:
        raise InputError(*problems, *error.problems) from None
    plan = Plan(
        name=protocol.group or re.sub(r"[^A-Za-z0-9_]+", "_", path.stem)[:60],
        path=path,
        content=content,
        protocol_sha256=sha256_of_bytes(content),
        protocol=protocol,
        configurations={row.configuration_id: row for row in rows},
        claims=claims,
        open_slots=count_open_slots(protocol, len(rows)),
        warnings=[*warnings, *_warnings(protocol, rows)],
    )
    refuse([*problems, *_count_problems(plan)])
    return plan


def _configurations(protocol: Protocol, path: Path, depth: int = 0) -> list[Row]:
    """Build the protocol's rows. `depth` counts the original protocols followed so far."""

    def check_size(row_count: int) -> None:
        check_claim_limit(protocol, len(protocol.prediction_origins) or row_count)

    given, framework = protocol.configurations, protocol.framework
    if isinstance(given, str):
        table = path.parent / given.strip().replace("\\", "/")
        rows = table_rows(table, ("configuration_id", *framework.required_columns))
    elif given:
        rows = inline_rows(given, f"{path}, configurations", check_size)
        if not framework.is_users_command:
            refuse(unknown_settings(rows, framework.own_columns))
    elif protocol.script and not protocol.prediction_origins:
        rows = [(str(path), {"configuration_id": "script"})]
    elif protocol.prediction_origins and protocol.original_protocol:
        if depth >= MAX_DEPTH:
            cause = f"leads back to itself, or through more than {MAX_DEPTH} protocols."
            raise InputError(Problem("original_protocol", cause, "name the first study."))
        source = path.parent / protocol.original_protocol
        original = _configurations(parse_protocol(read_bytes(source), source), source, depth + 1)
        rows = [(str(source), stated(row)) for row in original]
    elif protocol.prediction_origins:
        rows = table_rows(SHIPPED / "targets.csv")
    else:
        fix = "add a CSV path, a list of rows or a grid; `rlvram init` writes an example."
        raise InputError(Problem(f"{path}, configurations", "is missing.", fix))
    check_size(len(rows))
    for _, row in rows:
        row.setdefault("gpu_count", protocol.allocation_gpus)
        row.setdefault("model_id", protocol.model)
    written = (row for _, row in rows)
    configurations = list(map(framework.planned_row, build_configurations(rows), written))
    if not (origins := protocol.prediction_origins):
        return configurations
    by_id = {row.configuration_id: row for row in configurations}
    refuse(
        Problem(
            f"prediction_origins.{name}",
            f"names {origin!r}, which is not a configuration.",
            f"did you mean {nearest(origin, by_id)!r}?",
        )
        for name, origin in origins.items()
        if origin not in by_id
    )
    return [by_id[old].model_copy(update={"configuration_id": new}) for new, old in origins.items()]


def _apply_device(protocol: Protocol, rows: list[Row], warnings: list[str]) -> list[Row]:
    """Give every row the protocol's device, and say where a row stated another."""
    device: dict[str, Any] = {
        "device_capacity_mib": protocol.device_capacity_mib,
        "margin_limit_mib": protocol.memory_margin_limit_mib,
        "gpu_monitor_interval_ms": protocol.gpu_monitor_interval_ms,
        "accelerator": "host memory" if protocol.device == "host" else protocol.accelerator,
    }
    device = {key: value for key, value in device.items() if value is not None}
    warnings += [
        f"The protocol's {key} ({value}) replaces the one in its configurations."
        for key, value in device.items()
        if any(getattr(row, key) not in (None, value) for row in rows)
    ]
    if generic := protocol.vendor.generic_name:  # `predict` tells the vendor by the row's GPU
        rows = [row.model_copy(update={"accelerator": row.accelerator or generic}) for row in rows]
    with_interval = {"gpu_monitor_interval_ms": DEFAULT_INTERVAL_MS} | device
    updates = (device if row.gpu_monitor_interval_ms else with_interval for row in rows)
    return [
        row if update.items() <= vars(row).items() else row.model_copy(update=update)
        for row, update in zip(rows, updates, strict=True)
    ]


def _allocation_problems(protocol: Protocol) -> Iterator[Problem]:
    gpus, nodes = protocol.allocation_gpus, protocol.allocation_nodes
    if gpus % nodes:
        cause = f"is {gpus}, which does not divide among {nodes} nodes."
        yield Problem("allocation_gpus", cause, f"count all nodes' GPUs: a multiple of {nodes}.")
    elif protocol.gpus_per_node > MAX_GPUS_PER_NODE:
        cause = f"is {gpus}, and should be at most {MAX_GPUS_PER_NODE} for each node."
        yield Problem("allocation_gpus", cause, "lower it, or raise allocation_nodes.")


def _protocol_problems(protocol: Protocol) -> Iterator[Problem]:
    cap = protocol.resource_cap
    if protocol.memory_margin_limit_mib > protocol.device_capacity_mib:
        cause = f"is above device_capacity_mib ({protocol.device_capacity_mib})."
        yield Problem("memory_margin_limit_mib", cause, "lower it; 95% of the capacity is usual.")
    needed = timing.least_run_seconds(protocol) + timing.warning_seconds(cap)
    if needed >= timing.wall_seconds(cap):
        cause = f"leaves no time for a run: payload, cleanup and warning need {needed:g} s."
        fix = "raise it, or lower payload_timeout_seconds."
        yield Problem("resource_cap.wall_minutes_per_allocation", cause, fix)
    if protocol.script and not framework_named(protocol.trainer_name).script_variant:
        yield Problem("script", "needs the trainer verl.", "remove one of the two.")
    if protocol.script and protocol.workloads:
        yield Problem("workloads", "has no effect: a script brings its own data.", "remove it.")
    if protocol.verl_overrides and not protocol.framework.apply_overrides:
        yield Problem("verl_overrides", "has no effect on this trainer.", "remove it.")


def _row_problems(protocol: Protocol, row: Row) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    if row.gpu_count > protocol.allocation_gpus:
        cause = f"gpu_count {row.gpu_count} is more than allocation_gpus."
        yield Problem(place, cause, f"use {protocol.allocation_gpus} or fewer, or allocate more.")
    if row.gpu_count % (nodes := protocol.allocation_nodes):
        cause = f"gpu_count {row.gpu_count} does not divide among {nodes} nodes."
        yield Problem(place, cause, f"count all nodes' GPUs: a multiple of {nodes}.")
    if (row.gpu_monitor_interval_ms or 0) >= protocol.max_trace_gap_ms:
        cause = "gpu_monitor_interval_ms is not below max_trace_gap_ms, so no trace can be valid."
        yield Problem(place, cause, "sample more often, or allow longer gaps.")
    framework = protocol.framework
    if framework.needs_model and row.model_id is None:
        yield Problem("model", "is missing.", "add a Hugging Face id or a model's folder.")
    elif (framework.needs_model or protocol.script) and protocol.model not in (None, row.model_id):
        cause = f"model_id {row.model_id!r} is not the protocol's model {protocol.model!r}."
        yield Problem(place, cause, "make them agree, or leave the column out.")
    yield from framework.row_problems(row)
    if framework.needs_data and row.workload_id not in WORKLOADS | protocol.workloads:
        fix = f"use one of {', '.join(WORKLOADS)}, or describe it under workloads."
        yield Problem(place, f"workload_id {row.workload_id!r} is unknown.", fix)


def _no_effect_problems(protocol: Protocol, rows: list[Row]) -> Iterator[Problem]:
    """Refuse settings that no run would get, since a label would then name what never ran."""
    if protocol.framework.is_users_command:
        return
    if protocol.model_revision and not any(row.model_id for row in rows):
        fix = "give the protocol a model too, or remove it."
        yield Problem("model_revision", "has no effect on the script's own model.", fix)
    for column in _unknown_columns(protocol, rows):
        for name in FRAMEWORKS:
            if fix := framework_named(name).fix_for_key_as_column(column):
                cause = f"is {name}'s name, which no run would get."
                yield Problem(f"configurations, {column}", cause, fix)


def _unknown_columns(protocol: Protocol, rows: list[Row]) -> list[str]:
    extra = {column for row in rows for column in row.model_extra or ()}
    return sorted(extra.difference(protocol.framework.own_columns))


def _secret_column_problems(rows: list[Row]) -> Iterator[Problem]:
    """Refuse a secret in a column: records and exports show columns, which cannot be masked."""
    cells = {
        cell for row in rows for cell in (row.model_extra or {}).items() if type(cell[1]) is str
    }
    for name in sorted({name for name, value in cells if is_secret(name, value)}):
        cause = "holds a secret, which the campaign's records would show."
        fix = "pass it in a variable, or rename the column if it is no secret."
        yield Problem(f"configurations, {name}", cause, fix)


def _count_problems(plan: Plan) -> Iterator[Problem]:
    protocol, cap = plan.protocol, plan.protocol.resource_cap
    for key, given, actual in (
        ("planned_pairs", protocol.planned_pairs, plan.pair_count),
        ("planned_processes", protocol.planned_processes, plan.run_count),
        ("target_configurations", protocol.target_configurations, len(plan.configurations)),
        ("resource_cap.initial_allocations", cap.initial_allocations, len(plan.claims)),
        ("resource_cap.gpus_per_allocation", cap.gpus_per_allocation, protocol.allocation_gpus),
    ):
        if given not in (None, actual):
            cause = f"states {given}, but the plan has {actual}."
            yield Problem(key, cause, f"set it to {actual}, or correct the plan.")
    if plan.max_reserved_gpu_hours > cap.maximum_reserved_gpu_hours + 1e-9:
        cause = (
            f"is {cap.maximum_reserved_gpu_hours:g}, but "
            f"{counted(plan.most_allocations, 'claim')} × "
            f"{counted(protocol.allocation_gpus, 'GPU')} × "
            f"{cap.wall_minutes_per_allocation} min can reserve "
            f"{plan.max_reserved_gpu_hours:g} GPU-hours."
        )
        fix = "raise the cap, or plan fewer or shorter claims."
        yield Problem("resource_cap.maximum_reserved_gpu_hours", cause, fix)


def _warnings(protocol: Protocol, rows: list[Row]) -> Iterator[str]:
    cap = protocol.resource_cap
    closing = timing.closing_seconds(cap, on_slurm=True)
    needed = protocol.runs_per_claim * timing.run_seconds(cap) + closing
    if protocol.runs_per_claim > 1 and needed > timing.wall_seconds(cap):
        yield (
            f"A pair may need {needed / 60:.1f} min, more than the wall limit: after a slow "
            "first run, the second is lost as no_time_left."
        )
    if protocol.framework.is_users_command:  # it may read any column
        return
    ignored = protocol.framework.unused_columns_on(protocol.device)
    unused = _unknown_columns(protocol, rows)
    unused += [key for key in ignored if len({getattr(row, key) for row in rows}) > 1]
    if unused:
        yield f"The {protocol.trainer} trainer does not use {', '.join(unused)}."
