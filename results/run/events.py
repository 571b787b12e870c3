"""Read the stages and steps that a trainer reported. Any line may be cut off or malformed."""

import json
import math
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocols.trainers import known_metrics
from ...protocols.vocabulary import Stage
from ..store.records import EVENTS, METRICS, Exit
from .unfinished import is_unfinished

MAX_LINE_BYTES = 2**20
MAX_STAGE_CHANGES = 200_000
MAX_STAGE_NAMES = 100
MAX_STEP = 1_000_000
MAX_NOTES = 20
# This metric marks the steps of a real job under `measure`, whose failed rollouts cost no label.
WATCHED = "rlvram/watched"


@dataclass
class Step:
    """One training step: when it ended, if known, and its metrics."""

    seconds: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def lost_rollouts(self) -> bool:
        """Whether its framework says that it ran on fewer responses than were asked for."""
        return any((self.metrics.get(name) or 0) > 0 for name in known_metrics().failed_rollouts)


@dataclass
class Events:
    """The stages, steps and notes that a trainer reported. Stages may have any name."""

    stage_changes: list[tuple[float, str]] = field(default_factory=list)  # seconds, stage entered
    steps: dict[int, Step] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def last_stage(self) -> str | None:
        """None if the trainer reported no stages."""
        return self.stage_changes[-1][1] if len(self.stage_changes) > 1 else None

    def missing_steps(self, required: int) -> int:
        """How many of the steps from 1 to `required` were not reported."""
        return required - sum(1 <= number <= required for number in self.steps)

    def has_failed_rollouts(self) -> bool:
        return any(
            (step.lost_rollouts() and WATCHED not in step.metrics)
            or step.metrics.get("failed_rollouts", 0) > 0
            for step in self.steps.values()
        )


def json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line that is a JSON object, with the offset at which it ends."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        inside_long_line = False
        while line := file.readline(MAX_LINE_BYTES):
            skip, inside_long_line = inside_long_line, not line.endswith(b"\n")
            try:
                value = None if skip else json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(value, dict):
                yield file.tell(), value


def read_events(folder: Path, ended: Exit, observations: Sequence[Mapping[str, Any]]) -> Events:
    """Read a run's events and metrics. The sampler's observations say when each line arrived."""
    events = Events(stage_changes=[(ended["start_seconds"], Stage.INITIALIZING)])
    arrivals = [seen for seen in observations if "events_bytes" in seen]
    sizes = [seen["events_bytes"] for seen in arrivals]
    stages: set[str] = {Stage.INITIALIZING}
    latest_seconds = math.inf if is_unfinished(ended) else ended["end_seconds"]
    for offset, event in json_lines(folder / EVENTS):
        position = bisect_left(sizes, offset)
        arrived = arrivals[position]["seconds"] if position < len(sizes) else latest_seconds
        seconds = _event_seconds(event, arrived, events.stage_changes[-1][0], ended)
        if is_unfinished(ended) and seconds > ended["end_seconds"]:
            break  # its samples are not in the trace yet
        stage = event.get("stage")
        if isinstance(stage, str) and stage and len(events.stage_changes) < MAX_STAGE_CHANGES:
            stage = _text(stage, 60)
            if stage in stages or len(stages) < MAX_STAGE_NAMES:
                stages.add(stage)
                events.stage_changes.append((seconds, stage))
        if isinstance(note := event.get("note"), str) and len(events.notes) < MAX_NOTES:
            events.notes.append(_text(note, 500))
        if step := _add_step(events, event.get("step"), event):
            step.seconds = seconds
    for _, line in json_lines(folder / METRICS):
        if isinstance(line.get("data"), dict):
            _add_step(events, line.get("step"), line["data"])
    return events


def clock_was_steady(ended: Exit) -> bool:
    return abs(ended["clock_step_seconds"]) < 0.05


def _event_seconds(event: Mapping[str, Any], arrived: float, earliest: float, ended: Exit) -> float:
    """The trainer's own time where it is plausible, else when the sampler saw the line."""
    stated = _number(event.get("time"))
    if stated is not None and clock_was_steady(ended):
        seconds = stated - ended["origin_at"]
        if earliest <= seconds <= arrived + 0.05:
            return seconds
    return max(arrived, earliest)


def _add_step(events: Events, number: Any, values: Mapping[str, Any]) -> Step | None:
    if type(number) is not int or not 0 <= number <= MAX_STEP:
        return None
    step = events.steps.setdefault(number, Step())
    for name, value in values.items():
        if name not in ("step", "time") and (metric := _number(value)) is not None:
            step.metrics[sys.intern(_text(name, 200))] = metric
    return step


def _number(value: Any) -> float | None:
    try:
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    except OverflowError:
        return None


def _text(given: str, limit: int) -> str:
    return given[:limit].encode(errors="replace").decode()  # JSON allows lone surrogates
