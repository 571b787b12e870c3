"""Write a campaign as CSV tables. None becomes a blank, and text never becomes a formula."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

from ...protocols.errors import refuse
from ...protocols.secrets import hidden_data
from ..audit.audited_folder import AuditedFolder, open_audited, peak_stage
from ..audit.costs import AllocationCost
from ..audit.kept_evidence import KeptEvidence
from ..audit.output_files import destination_problems, file_problems, replacing
from ..audit.recompute import audit_campaign
from ..audit.summary import Summary
from .configurations import configuration_columns, configuration_rows
from .probes import PROBE_COLUMNS, probe_rows
from .steps import run_steps, step_columns, step_rows

Row = Mapping[str, object]

# Every row ends with these, because people copy single rows. They also identify an earlier export.
MARK_COLUMNS = ("simulated", "audit_ok", "device", "campaign")
ATTEMPT_COLUMNS = (
    *("configuration_id", "seed", "state", "reason", "peak_mib", "partial_peak_mib", "peak_stage"),
    *("host_peak_mib", "margin_limit_mib", "gpu_count", "steps_done", "seconds", "exit_code"),
    *("claim", "position", "gpu_uuids", "folder", "detail", "longest_gap_ms"),
    *("tokens_per_second", "step_seconds"),
)
_NODE_COLUMNS = ("allocation_nodes", "gpu_nodes", "peak_node", "peak_gpu")  # on several nodes
_SEARCH_COLUMNS = ("purpose", "replaced_by", "counts")
ALLOCATION_COLUMNS = (*(field.name for field in fields(AllocationCost)), "gpu_seconds")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def export_tables(
    source: Path, folder: Path, audit: Callable[..., Summary] = audit_campaign
) -> tuple[AuditedFolder, dict[Path, int]]:
    """Audit `source`, and write its tables into `folder`. Also returns each table's row count."""
    audited = open_audited(source, audit, KeptEvidence(run_steps, memory_only=False))
    node_columns = _NODE_COLUMNS if audited.node_count > 1 else ()
    search_columns = _SEARCH_COLUMNS if audited.summary and audited.summary.answer else ()
    attempt_columns = (*ATTEMPT_COLUMNS, *node_columns, *search_columns)
    tables = {
        "configurations.csv": (configuration_columns(audited), configuration_rows(audited)),
        "attempts.csv": (attempt_columns, _attempt_rows(audited)),
        "allocations.csv": (ALLOCATION_COLUMNS, _allocation_rows(audited)),
        "steps.csv": (step_columns(audited), step_rows(audited)),
    }
    search = audited.summary.plan.protocol.search if audited.summary else None
    if search and search.probes:
        tables["probes.csv"] = PROBE_COLUMNS, probe_rows(audited)
    refuse(destination_problems(folder))
    signature = ",".join(MARK_COLUMNS).encode()
    refuse(problem for name in tables for problem in file_problems(folder / name, signature))
    values = (audited.simulated, not audited.problems, audited.device, audited.name)
    marks = dict(zip(MARK_COLUMNS, values, strict=True))
    with ExitStack() as drafts:  # no table is replaced until all are written
        return audited, {
            folder / name: _write(drafts.enter_context(replacing(folder / name)), *table, marks)
            for name, table in tables.items()
        }


def cell(value: object) -> str:
    """The text of one cell, which a spreadsheet will not run as a formula."""
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(value)
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    text = _CONTROL_CHARACTER.sub(" ", text)
    return f"'{text}" if _FORMULA.match(text) else text


def _write(path: Path, columns: Sequence[str], rows: Iterable[Row], marks: Row) -> int:
    columns, count = [name for name in columns if name not in marks], 0
    mark_cells = [cell(hidden_data(value, name)) for name, value in marks.items()]
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(cell, [*columns, *marks]))
        for row in rows:
            cells = [cell(hidden_data(row.get(name), name)) for name in columns]
            writer.writerow(cells + mark_cells)
            count += 1
    return count


def _attempt_rows(audited: AuditedFolder) -> Iterator[Row]:
    for slot in audited.slots:
        unplanned = () if audited.summary else ("configuration_id", "seed", "claim", "position")
        peak_node, peak_gpu = audited.peak_place(slot) or (None, None)
        yield {
            **vars(slot),
            **dict.fromkeys(unplanned),
            "peak_stage": peak_stage(slot),
            "margin_limit_mib": audited.limit_mib,
            "steps_done": None if slot.seconds is None else slot.steps_done,
            "gpu_uuids": [device["uuid"] for device in slot.devices],
            "allocation_nodes": audited.node_count,
            "gpu_nodes": [device.get("node") for device in slot.devices],
            "peak_node": peak_node,
            "peak_gpu": peak_gpu,
            **_without_gpus(audited),
        }


def _allocation_rows(audited: AuditedFolder) -> Iterator[Row]:
    for cost in audited.summary.allocations if audited.summary else []:
        gpu_seconds = None if cost.seconds is None else round(cost.gpus * cost.seconds, 3)
        yield vars(cost) | {"gpu_seconds": gpu_seconds} | _without_gpus(audited)


def _without_gpus(audited: AuditedFolder) -> dict[str, None]:
    """Blanks for the GPU columns, if host memory was measured."""
    names = ("gpus", "gpu_count", "gpu_uuids", "gpu_seconds")
    return dict.fromkeys(names) if audited.on_host else {}
