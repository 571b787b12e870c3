"""The options of one `fit` command, and the columns that they give every run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....frameworks.verl.scripts.columns import script_changes
from ....frameworks.verl.search_axes import Columns
from ....protocols.configuration import Row
from ....protocols.planning.configuration_rows import build_configurations
from ....protocols.search.candidates import SPEED
from ..script_protocol import Resources

BASELINE = "own"  # the candidate with the script's own settings


@dataclass(frozen=True)
class FitRequest:
    """The options of one `fit` command. The script runs in the current folder."""

    script: Path
    arguments: Sequence[str] = ()
    resources: Resources = field(default_factory=Resources)
    maximize: str = SPEED
    varied: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # columns of every candidate
    allow: Sequence[str] = ()  # the leading words of commands that a trial also runs
    seeds: int = 1
    max_runs: int | None = None
    max_gpu_hours: float | None = None
    is_local: bool = False
    verl_version: str | None = None  # of the verl that the script imports, if it was found
    whole_runs: bool = False  # do not probe


def held_row(request: FitRequest, document: Mapping[str, Any]) -> Columns:
    """The columns that every run of the search has."""
    return {
        "configuration_id": BASELINE,
        "gpu_count": document["allocation_gpus"],
        "total_training_steps": document["configurations"][0]["total_training_steps"],
        **request.fixed,
    }


def parsed_row(place: str, written: Columns) -> Row:
    """Check the columns of a script's row. `place` names it in an error."""
    [row] = build_configurations([(place, written)])
    return script_changes(row, written)
