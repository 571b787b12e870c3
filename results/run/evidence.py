"""One run's raw evidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...monitors.idle import IdleCheck
from ...monitors.trace.format import OBSERVATIONS_FILE, TRACE_FILE, Finding
from ...monitors.trace.read import Trace, largest, parse_trace
from ..store.files import Store
from ..store.records import EXIT, IDLE_AFTER, LAUNCH, Exit, Launch
from .events import Events, Step, clock_was_steady, json_lines, read_events

_LOGGED_AT = "rlvram/logged_at"  # our hook adds it to verl's metrics


@dataclass(frozen=True)
class Evidence:
    """What an ended run left in its folder, apart from its log."""

    folder: Path
    launch: Launch
    ended: Exit
    trace: Trace
    events: Events
    findings: dict[Finding, str]  # the sampler's first finding of each kind
    idle_after: IdleCheck | None

    def stage_peaks_mib(self) -> dict[str, float]:
        times, names = zip(*self.events.stage_changes, strict=True)
        starts = np.searchsorted(self.trace.seconds, np.round(times, 3))
        ends = [*starts[1:], len(self.trace.seconds)]
        fullest = self.trace.fullest_mib()
        peaks: dict[str, float] = {}
        for name, start, end in zip(names, starts, ends, strict=True):
            if start < end and (peak := largest(fullest[start:end])) is not None:
                peaks[str(name)] = max(peak, peaks.get(name, peak))
        return peaks

    def sampled_steps(self) -> Iterator[tuple[int, Step, slice]]:
        """Each step with its samples: since the step before, so the first includes the start-up."""
        end = 0
        for number, step in sorted(self.events.steps.items()):
            start, seconds = end, self._end_seconds(step)
            if seconds is not None:
                end = max(start, int(np.searchsorted(self.trace.seconds, seconds, "right")))
            yield number, Step(seconds, step.metrics), slice(start, end)

    def _end_seconds(self, step: Step) -> float | None:
        if step.seconds is not None or _LOGGED_AT not in step.metrics:
            return step.seconds
        seconds = step.metrics[_LOGGED_AT] - self.ended["origin_at"]
        during_run = 0 <= seconds <= self.ended["cleaned_seconds"]
        return seconds if during_run and clock_was_steady(self.ended) else None


def read_evidence(store: Store, run: str, memory_only: bool = False) -> Evidence | None:
    """The evidence in the folder `run` of the store; None if the run left no exit record."""
    launch, ended = store.read(f"{run}/{LAUNCH}"), store.read(f"{run}/{EXIT}")
    if launch is None or ended is None:
        return None
    folder = store.root / run
    observations = [seen for _, seen in json_lines(folder / OBSERVATIONS_FILE)]
    content = (folder / TRACE_FILE).read_bytes() if (folder / TRACE_FILE).is_file() else b""
    return Evidence(
        folder=folder,
        launch=launch,
        ended=ended,
        trace=parse_trace(content, len(launch["devices"]), memory_only),
        events=read_events(folder, ended, observations),
        findings={
            kind: str(seen[kind])
            for seen in reversed(observations)
            for kind in Finding
            if kind in seen
        },
        idle_after=store.read(f"{run}/{IDLE_AFTER}"),
    )
