"""Measured configurations: the shipped ones (data/README.md has their credit), or any table."""

from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict

from ...protocols.configuration import MEMORY_SETTINGS, REQUIRED_SETTINGS, Configuration
from ...protocols.errors import InputError, Problem, map_or_refuse
from ...protocols.planning.configuration_rows import build_configurations, table_rows
from ...protocols.reading.field_types import AnyCase, Mib, parse_integer
from ...protocols.reading.tables import Row, read_table
from ...protocols.reading.validation import UserModel, validate
from ...protocols.vocabulary import Label, Stage

DATA = Path(__file__).parents[1] / "data"
ONLY_REAL = "calibrate on runs of verl on real GPUs."


@dataclass(frozen=True)
class Measurement:
    """A configuration with its measured label and peak."""

    configuration: Configuration
    state: Label
    peak_mib: float | None  # the largest peak over the seeds, if all of them completed


class _Result(UserModel):
    model_config = ConfigDict(extra="ignore")

    observed_state: Annotated[Label, AnyCase]
    max_completed_run_peak_mib: Mib | None = None


def exported_nodes(row: Configuration, place: str) -> int:
    """Read a row's number of nodes. `export` writes that column only if there are several."""
    try:
        nodes = parse_integer((row.model_extra or {}).get("allocation_nodes") or 1)
    except ValueError:
        nodes = 0
    if nodes < 1 or row.gpu_count % nodes:
        cause = f"is no number of nodes that {row.gpu_count} GPUs divide among."
        place = f"{place}, {row.configuration_id}, allocation_nodes"
        raise InputError(Problem(place, cause, "correct it, or leave it blank for one node."))
    return nodes


def read_measurements(path: Path) -> list[Measurement]:
    """Read a table that has the columns of transfer_configurations.csv."""
    required = ("configuration_id", "model_id", *REQUIRED_SETTINGS, "observed_state")
    configurations = build_configurations(table_rows(path, required))
    return map_or_refuse(_measurement, configurations, read_table(path, required).rows)


def _measurement(configuration: Configuration, row: Row) -> Measurement:
    result = validate(_Result, row.cells, row.place)
    completed = result.observed_state in (Label.WITHIN_MARGIN, Label.ABOVE_MARGIN)
    peak_mib = result.max_completed_run_peak_mib if completed else None
    return Measurement(configuration, result.observed_state, peak_mib)


@cache
def published_measurements() -> tuple[Measurement, ...]:
    """The transfer table, then the later one, in file order. Every row is resolved."""
    tables = (DATA / f"{name}_configurations.csv" for name in ("transfer", "later"))
    return tuple(each for table in tables for each in read_measurements(table))


@cache
def further_measurements() -> tuple[Measurement, ...]:
    """The resolved rows on the MI250X, full fine-tuning, PPO, forced lengths and longer runs."""
    rows = read_measurements(DATA / "more_configurations.csv")
    return tuple(each for each in rows if each.state != Label.UNRESOLVED)


@cache
def published_stages() -> dict[str, dict[str, float]]:
    """By configuration_id, the mean peak of each stage that was recorded."""
    rows = read_table(DATA / "stage_means.csv", ["configuration_id"]).rows
    columns = {stage.value: f"mean_{stage.value}_mib" for stage in Stage}
    return {
        row.cells["configuration_id"]: {
            stage: float(row.cells[name]) for stage, name in columns.items() if row.cells.get(name)
        }
        for row in rows
    }


def published_measurement(configuration: Configuration) -> Measurement | None:
    """The first published row with the same model and settings."""
    settings = attrgetter(*MEMORY_SETTINGS)
    wanted = settings(configuration)
    return next((m for m in published_measurements() if settings(m.configuration) == wanted), None)
