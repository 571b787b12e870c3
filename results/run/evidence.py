"""Read the raw evidence of one run, on all its nodes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...monitors.idle import IdleCheck
from ...monitors.trace.format import OBSERVATIONS_FILE, TRACE_FILE, Finding
from ...monitors.trace.read import Trace, largest, last_sample_seconds, read_trace
from ...protocols.noted_secrets import remember_noted
from ...protocols.secrets import remember
from ...protocols.vocabulary import Reason
from ..store.files import Store
from ..store.records import CONFIG, EXIT, IDLE_AFTER, LAUNCH, Exit, Launch, node_folder
from .events import Events, Step, clock_was_steady, json_lines, read_events
from .stage_visits import part_bounds, visit_bounds
from .unfinished import STARTED, ending_so_far, is_unfinished

_LOGGED_AT = "rlvram/logged_at"  # rlvram's hook adds it to verl's metrics


@dataclass(frozen=True)
class Evidence:
    """What a run left in its folder, apart from its log."""

    folder: Path
    launch: Launch
    ended: Exit
    trace: Trace
    events: Events
    findings: dict[Finding, str]  # the sampler's first finding of each kind
    idle_after: IdleCheck | None
    peers: dict[str, "Evidence | None"] = field(default_factory=dict)  # the other nodes', by name

    def configuration(self) -> dict[str, Any] | None:
        """The run's columns. None under `measure`, or if the file is damaged."""
        try:
            columns = json.loads((self.folder / CONFIG).read_bytes())
        except (OSError, ValueError):
            return None
        return columns if isinstance(columns, dict) else None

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
        """Each step with the samples since the step before. The first includes the start-up."""
        end = 0
        for number, step in sorted(self.events.steps.items()):
            start, seconds = end, _end_seconds(step, self.ended)
            if seconds is not None:
                end = max(start, int(np.searchsorted(self.trace.seconds, seconds, "right")))
            yield number, Step(seconds, step.metrics), slice(start, end)

    def nodes(self) -> Iterator[tuple["Evidence", float]]:
        """Each node that left evidence, with what to add to its seconds to get the head's."""
        yield self, 0
        for peer in self.launch.get("peers", ()):
            if other := self.peers.get(peer["name"]):
                origin_at = other.ended["origin_at"] - peer["clock_offset_seconds"]
                yield other, origin_at - self.ended["origin_at"]

    def steps_on(self, node: "Evidence", shift_seconds: float) -> Iterator[tuple[int, Step, slice]]:
        """The head's steps, each with the samples of another node."""
        shifted = replace(node.trace, seconds=node.trace.seconds + shift_seconds)
        return replace(self, trace=shifted).sampled_steps()

    def unsampled_nodes(self) -> dict[str, str]:
        """The nodes that `measure` did not sample throughout, each with the reason."""
        found = {}
        for peer in self.launch.get("peers", ()) if self.launch.get("job_id") else ():
            other = self.peers[peer["name"]]
            ending = other and (other.ended["ended_by"], other.ended["exit_code"])
            goes_on = self.is_unfinished and ending == (Reason.RUNNING, None)
            if "fault" in peer or not (goes_on or ending == ("exit", 0)):
                found[peer["name"]] = peer.get("fault", "Its sampler did not last to the end.")
        return found

    @property
    def awaits_a_node(self) -> bool:
        """Whether another node's last record may still come. `measure` makes no idle check."""
        return not all(
            peer and (peer.idle_after or not peer.launch["idle_before"])
            for peer in self.peers.values()
        )

    @property
    def is_unfinished(self) -> bool:
        return is_unfinished(self.ended)


def read_evidence(
    store: Store, run: str, memory_only: bool = False, unfinished: bool = False
) -> Evidence | None:
    """The evidence in the folder `run` of the store.

    None if the run left no exit record, unless `unfinished` asks for what there is so far.
    """
    head = _read_node(store, run, memory_only, unfinished, [], [])
    if head is None or not head.launch.get("peers"):
        return head
    peers = {}
    for rank, peer in enumerate(head.launch["peers"], 1):
        origin_at = head.ended["origin_at"] + peer["clock_offset_seconds"]
        stages = [(origin_at + seconds, name) for seconds, name in head.events.stage_changes[1:]]
        cuts_at = [origin_at + seconds for seconds in _cuts(head.events, head.ended)]
        peers[peer["name"]] = _read_node(
            store, node_folder(run, rank), memory_only, unfinished, stages, cuts_at
        )
    return replace(head, peers=peers)


def _read_node(
    store: Store,
    run: str,
    memory_only: bool,
    unfinished: bool,
    stages: list[tuple[float, str]],
    cuts_at: list[float],
) -> Evidence | None:
    """Read one node. `stages` and `cuts_at` are the head's, in Unix seconds by this clock."""
    launch, ended = store.read(f"{run}/{LAUNCH}"), store.read(f"{run}/{EXIT}")
    if launch is None or (ended is None and not unfinished):
        return None
    remember(launch["command"])  # an earlier release stored its secrets, and the log may quote them
    folder, device_count = store.root / run, len(launch["devices"])
    if ended is None:
        remember_noted(folder)  # its secrets have not been removed from the log yet
        sampled_seconds = last_sample_seconds(folder / TRACE_FILE, device_count)
        so_far = ending_so_far(launch, store.read(f"{run}/{STARTED}"), sampled_seconds)
        ended = store.read(f"{run}/{EXIT}") or so_far  # it may have ended meanwhile
    observations = [seen for _, seen in json_lines(folder / OBSERVATIONS_FILE)]
    events = read_events(folder, ended, observations)
    # A node that reports no stages of its own takes those of the head.
    if stages and (events.last_stage is None or launch.get("only_serves")):
        start = ended["start_seconds"]
        events.stage_changes[1:] = [(max(start, at - ended["origin_at"]), n) for at, n in stages]
    run_seconds, cuts_seconds = (ended["start_seconds"], ended["end_seconds"]), _cuts(events, ended)
    cuts_seconds += [at - ended["origin_at"] for at in cuts_at]
    return Evidence(
        folder=folder,
        launch=launch,
        ended=ended,
        trace=read_trace(folder / TRACE_FILE, device_count, run_seconds, cuts_seconds, memory_only),
        events=events,
        findings={
            kind: str(seen[kind])
            for seen in reversed(observations)
            for kind in Finding
            if kind in seen
        },
        idle_after=store.read(f"{run}/{IDLE_AFTER}"),
    )


def _cuts(events: Events, ended: Exit) -> list[float]:
    """The times at which a step, a stage or a part of a stage begins."""
    stage_starts = np.round([seconds for seconds, _ in events.stage_changes], 3).tolist()
    step_ends = (_end_seconds(step, ended) for step in events.steps.values())
    cuts = [*stage_starts, *(math.nextafter(end, math.inf) for end in step_ends if end is not None)]
    return [*part_bounds(visit_bounds(cuts, ended["end_seconds"])).tolist()]


def _end_seconds(step: Step, ended: Exit) -> float | None:
    if step.seconds is not None or _LOGGED_AT not in step.metrics:
        return step.seconds
    seconds = step.metrics[_LOGGED_AT] - ended["origin_at"]
    during_run = 0 <= seconds <= ended["cleaned_seconds"]
    return seconds if during_run and clock_was_steady(ended) else None
