"""Measured configurations: the shipped ones (data/README.md has their credit), or any table."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict

from ...protocols.configuration import MEMORY_SETTINGS, REQUIRED_SETTINGS, Configuration
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.planning.configuration_rows import build_configurations, table_rows
from ...protocols.reading.field_types import AnyCase, Mib
from ...protocols.reading.tables import read_table
from ...protocols.reading.validation import UserModel, validate
from ...protocols.vocabulary import Label

DATA = Path(__file__).parents[1] / "data"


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


def settings_key(configuration: Configuration) -> tuple[object, ...]:
    """Equal for two configurations that are the same experiment."""
    return tuple(getattr(configuration, name) for name in MEMORY_SETTINGS)


def read_measurements(path: Path) -> list[Measurement]:
    """A table in the columns of transfer_configurations.csv."""
    required = ("configuration_id", "model_id", *REQUIRED_SETTINGS, "observed_state")
    configurations = build_configurations(table_rows(path, required))
    measurements: list[Measurement] = []
    problems: list[Problem] = []
    for configuration, row in zip(configurations, read_table(path, required).rows, strict=True):
        try:
            result = validate(_Result, row.cells, row.place)
        except InputError as error:
            problems += error.problems
            continue
        completed = result.observed_state in (Label.WITHIN_MARGIN, Label.ABOVE_MARGIN)
        peak_mib = result.max_completed_run_peak_mib if completed else None
        measurements.append(Measurement(configuration, result.observed_state, peak_mib))
    refuse(problems)
    return measurements


@cache
def shipped_table(name: Literal["transfer", "later"]) -> tuple[Measurement, ...]:
    return tuple(read_measurements(DATA / f"{name}_configurations.csv"))


def published_measurements() -> list[Measurement]:
    """The transfer table, then the later one, in file order. Every row is resolved."""
    return [*shipped_table("transfer"), *shipped_table("later")]


def published_measurement(configuration: Configuration) -> Measurement | None:
    """The first published row with the same model and settings."""
    key = settings_key(configuration)
    return next((m for m in published_measurements() if settings_key(m.configuration) == key), None)
