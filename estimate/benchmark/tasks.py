"""RLVRAMBench's transfer and holdout tasks, built from the measured table."""

import csv
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from pathlib import Path

from ...protocols.configuration import REQUIRED_SETTINGS
from ...protocols.errors import Problem, refuse
from ..calibration.constants import Observation
from ..calibration.measurements import DATA
from ..observations import benchmark_observations

_GPU_TRACK_WORKLOADS = ("gsm8k", "math")
_GPU_TRACK_LEVELS = ("c2", "c3", "c4")
_DEVICE_COLUMNS = ("accelerator", "device_capacity_mib", "margin_limit_mib")
_EXPORTED = ("model_id", *REQUIRED_SETTINGS, *_DEVICE_COLUMNS)


@dataclass(frozen=True)
class Task:
    """The measurements that a method may learn from, and those that it must predict."""

    name: str
    track: str  # the holdout has one for each held-out model
    sources: list[Observation]
    targets: list[Observation]

    @property
    def queries(self) -> dict[str, Observation]:
        return {f"{self.name}.{each.case.row.configuration_id}": each for each in self.targets}


def all_tasks() -> dict[str, list[Task]]:
    grid, holdout = _select(benchmark_observations(), study=("boundary", "four_gpu")), []
    for family in _values(grid, "model_family"):
        targets = _select(grid, model_family=family)
        sources = [each for each in grid if each not in targets]
        holdout.append(Task(f"holdout.{family}", family, sources, targets))
    return {"transfer": list(_transfer_tasks(grid)), "holdout": holdout}


def _select(rows: Sequence[Observation], **wanted: object) -> list[Observation]:
    """Keep the rows whose columns have the wanted values. A tuple allows any of its values."""
    for column, value in wanted.items():
        allowed = value if isinstance(value, tuple) else (value,)
        rows = [each for each in rows if getattr(each.case.row, column) in allowed]
    return list(rows)


def _values(rows: Sequence[Observation], column: str) -> list[str]:
    return sorted({getattr(each.case.row, column) for each in rows})


def _transfer_tasks(main_grid: Sequence[Observation]) -> Iterator[Task]:
    published = benchmark_observations()
    boundary = _select(published, study="boundary")
    families, workloads = _values(boundary, "model_family"), _values(boundary, "workload_id")
    for (source, target), workload in product(permutations(families, 2), workloads):
        rows = _select(boundary, workload_id=workload)
        sides = _select(rows, model_family=source), _select(rows, model_family=target)
        yield Task(f"model.{source}.{target}.{workload}", "model", *sides)
    for family, workload in product(families, workloads):
        rows = _select(boundary, model_family=family)
        sources = _select(rows, workload_id=workload)
        targets = [each for each in rows if each not in sources]
        yield Task(f"workload.{family}.{workload}", "workload", sources, targets)
    grid = _select(main_grid, configuration_level=_GPU_TRACK_LEVELS)
    for family, workload, counts in product(families, _GPU_TRACK_WORKLOADS, ((2, 4), (4, 2))):
        rows = _select(grid, model_family=family, workload_id=workload)
        sides = _select(rows, gpu_count=counts[0]), _select(rows, gpu_count=counts[1])
        yield Task(f"gpu_count.{family}.{workload}.to{counts[1]}", "gpu_count", *sides)
    horizon = _select(published, study="horizon_followup")
    for family, workload in product(families, workloads):
        if rows := _select(horizon, model_family=family, workload_id=workload):
            sides = _select(rows, condition="source"), _select(rows, condition="long")
            yield Task(f"horizon.{family}.{workload}", "horizon", *sides)


def export_tasks(folder: Path) -> list[Path]:
    """Write the queries without their answers, and the source rows that each task may use."""
    tables: dict[Path, list[dict[str, object]]] = {}
    for kind, tasks in all_tasks().items():
        tables[folder / f"{kind}_queries.csv"] = [
            {"query_id": query_id, **_row(task, each)}
            for task in tasks
            for query_id, each in task.queries.items()
        ]
        tables[folder / f"{kind}_sources.csv"] = [
            _row(task, each)
            | {"observed_state": each.state, "max_completed_run_peak_mib": each.peak_mib}
            for task in tasks
            for each in task.sources
        ]
    copies = [folder / "model_metadata.json", folder / "README.md"]
    refuse(
        Problem(str(path), "already exists.", "export to another folder.")
        for path in (*tables, *copies)
        if path.exists()
    )
    folder.mkdir(parents=True, exist_ok=True)
    for path, rows in tables.items():
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    for path in copies:
        shutil.copyfile(DATA / path.name, path)
    return [*tables, *copies]


def _row(task: Task, observation: Observation) -> dict[str, object]:
    row = observation.case.row
    return {
        "task_id": task.name,
        "track": task.track,
        "configuration_id": f"{task.name}.{row.configuration_id}",
        "configuration_level": row.configuration_level,
        **{column: getattr(row, column) for column in _EXPORTED},
    }
