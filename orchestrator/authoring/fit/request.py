"""What the user asks `fit` for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....protocols.search.candidates import SPEED
from ..script_protocol import Resources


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
    seeds: int = 3
    max_runs: int | None = None
    max_gpu_hours: float | None = None
    is_local: bool = False
