"""The measured configurations that ship with rlvram (see data/README.md for their credit)."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..protocols.configuration import MEMORY_SETTINGS, Configuration
from ..protocols.configuration_sources import build_configurations, table_rows
from ..protocols.tables import read_table

DATA = Path(__file__).parent / "data"
PEAK_COLUMN = "max_completed_run_peak_mib"


@dataclass(frozen=True)
class Measurement:
    configuration: Configuration
    state: str
    peak_mib: float | None  # the largest peak of the runs that completed, if any did


def settings_key(configuration: Configuration) -> tuple[object, ...]:
    """Equal for two configurations that are the same experiment."""
    names = ("model_id", *MEMORY_SETTINGS, "lora_rank")
    return tuple(getattr(configuration, name) for name in names)


@cache
def shipped_table(name: str) -> tuple[Measurement, ...]:
    path = DATA / f"{name}_configurations.csv"
    results = [row.cells for row in read_table(path, [], []).rows]
    return tuple(
        Measurement(
            configuration,
            cells["observed_state"],
            float(cells[PEAK_COLUMN]) if PEAK_COLUMN in cells else None,
        )
        for configuration, cells in zip(
            build_configurations(table_rows(path)), results, strict=True
        )
    )


def published_measurements() -> list[Measurement]:
    """The transfer table, then the later one, in file order."""
    return [*shipped_table("transfer"), *shipped_table("later")]


def published_measurement(configuration: Configuration) -> Measurement | None:
    """The first published row with the same model and settings."""
    key = settings_key(configuration)
    return next((m for m in published_measurements() if settings_key(m.configuration) == key), None)
