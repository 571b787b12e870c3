"""Describe a search's runs: what each was for, what it is doing, and what came of it."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....protocols.counts import counted
from ....protocols.probing import records
from ....protocols.probing.records import ProbeLog, ProbeResult
from ....protocols.probing.stages import SPLIT_COLUMNS
from ....protocols.search.runs import NextSlot, Purpose
from ....protocols.vocabulary import Label, Reason, Stage
from ...audit.search_slots import met_the_limit
from ...audit.slots import Slot
from ...audit.summary import Summary
from ...store.records import EVENTS, METRICS, PROOF
from .names import mib, probe_name, rate, span, stage_name

_TAIL_BYTES = 64 * 1024  # a trainer's files may be huge, and only their end says where it is
_PURPOSES: dict[str, str] = {
    Purpose.BASELINE: "timing the baseline,",
    Purpose.SCREEN: "trying",
    Purpose.CONFIRM: "confirming",
    Purpose.PROOF: "the proof of",
}


@dataclass(frozen=True)
class Doing:
    """Where a running trainer is."""

    phase: str  # it changes a few times in a run, so a log can have a line for each
    detail: str = ""  # the stage or the probe within the phase
    is_news: bool = True  # False if the lines of the probes or of the run's end tell it already

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.phase, self.detail)))


_SHUTTING_DOWN = Doing("shutting down", is_news=False)


@dataclass(frozen=True)
class SearchRun:
    """One choice of a search, with its slot."""

    number: int  # from 1
    chosen: NextSlot
    slot: Slot
    probes: ProbeLog | None
    has_ended: bool

    @property
    def is_probing(self) -> bool:
        return self.chosen.purpose == Purpose.PROBE

    @property
    def is_running(self) -> bool:
        return self.slot.reason == Reason.RUNNING

    @property
    def aim(self) -> str:
        """What the run is for, such as "the proof of own, seed 1"."""
        chosen = self.chosen
        aim = "a start-up that probes"
        if not self.is_probing:
            purpose = _PURPOSES.get(chosen.purpose, chosen.purpose)
            aim = f"{purpose} {chosen.configuration_id}, seed {chosen.seed}"
        return f"{aim}, in place of run {chosen.replaces}" if chosen.replaces else aim

    @property
    def outcome(self) -> str:
        """What came of the run, without its figures."""
        slot, results = self.slot, self.probes["results"] if self.probes else []
        if self.is_running:
            return "running"
        if self.probes and self.probes["unavailable"]:
            return "the workers cannot be probed"
        if slot.reason == Reason.PROBED:
            return counted_probes(results)
        where = f" in {stage_name(slot.failed_stage)}" if slot.failed_stage else ""
        if self.met_the_limit:
            return f"{counted_probes(results)}, then out of memory{where}"
        if slot.state == Label.MEMORY_FAILURE:
            return f"out of memory{where}"
        if slot.state == Label.UNRESOLVED:
            return f"unresolved ({slot.reason})" if slot.folder else slot.reason.replace("_", " ")
        return slot.state.replace("_", " ")

    @property
    def met_the_limit(self) -> bool:
        return self.is_probing and met_the_limit(self.slot, self.probes)

    def ending(self) -> str:
        """The outcome of a run that has ended, with its peak, speed and time."""
        slot, parts = self.slot, [self.outcome]
        if slot.peak_mib is not None:
            parts.append(mib(slot.peak_mib))
        if slot.tokens_per_second:
            parts.append(f"{rate(slot.tokens_per_second)} tokens/s")
        if slot.seconds is not None:
            parts.append(f"after {span(slot.seconds)}")
        return ", ".join(parts)

    def probe_lines(self) -> dict[str, str]:
        """By its name, what the first probe of each kind measured. Repeats only refine a timing."""
        lines: dict[str, str] = {}
        if self.probes and (job := self.probes["job"]):
            for result in self.probes["results"]:
                name = probe_name(result, job)
                if name not in lines or result["outcome"] != records.OK:
                    lines[name] = _measured(result)
        return lines


def counted_probes(results: Sequence[ProbeResult]) -> str:
    """Count the comparisons of gradients apart, as `fit`'s JSON lists them apart."""
    checks = sum(each["batch"] == records.UNEVEN for each in results)
    probes = counted(len(results) - checks, "probe")
    return f"{probes}, {counted(checks, 'gradient check')}" if checks else probes


def search_runs(summary: Summary) -> list[SearchRun]:
    """A search's runs in their order, with one that is chosen but has not begun."""
    if summary.search is None:
        return []
    found = []
    pairs = zip(summary.search.choices, summary.search.runs, strict=False)
    for number, (choice, run) in enumerate(pairs, 1):
        if not 0 <= choice["claim"] < len(summary.slots):
            continue  # a damaged choice, which the audit names
        slot = summary.slots[choice["claim"]]
        is_waiting = slot.reason in (Reason.RUNNING, Reason.NOT_STARTED)
        has_ended = slot.claim in summary.search.taken_claims and not is_waiting
        found.append(SearchRun(number, run.chosen, slot, run.result.probes, has_ended))
    return found


def doing_now(summary: Summary, run: SearchRun) -> Doing:
    """Say where a running trainer is, from the end of the files that it appends to."""
    folder = summary.campaign.folder / str(run.slot.folder)
    if run.probes and (job := run.probes["job"]):
        if run.probes["ended"]:
            return _SHUTTING_DOWN
        probe = run.probes["unfinished"]
        return Doing("probing", probe_name(probe, job) if probe else "", is_news=False)
    events = list(_last_lines(folder / EVENTS))
    stages = [each["stage"][:60] for each in events if isinstance(each.get("stage"), str)]
    stage = stages[-1] if stages else Stage.INITIALIZING
    if proof := list(_last_lines(folder / PROOF)):
        if proof[-1].get("event") == "ended":
            return _SHUTTING_DOWN
        started = [str(each.get("stage")) for each in proof if each.get("event") == "started"]
        if started and started[-1] not in SPLIT_COLUMNS:
            return Doing(stage_name(started[-1]))
        return Doing("the worst-case batch", stage_name(started[-1]) if started else "")
    numbers = (each.get("step") for each in [*events, *_last_lines(folder / METRICS)])
    done = max((number for number in numbers if type(number) is int), default=0)
    # verl syncs the weights, and may validate, before its first step.
    before_steps = (Stage.INITIALIZING, Stage.WEIGHT_SYNC, Stage.VALIDATION)
    if not done and all(each in before_steps for each in stages):
        return Doing("starting the trainer")
    if run.is_probing:
        return Doing("generating a real batch")
    steps = summary.plan.configurations[run.slot.configuration_id].total_training_steps
    detail = stage_name(stage) if stages else ""
    return Doing(f"step {min(done + 1, steps):,} of {steps:,}", detail)


def _measured(result: ProbeResult) -> str:
    if result["outcome"] == records.OUT_OF_MEMORY:
        return "out of memory"
    if result["outcome"] != records.OK:
        return f"failed ({' '.join(str(result['detail']).split())[:200]})"
    if result["gradient_difference"] is not None:
        return f"differs by {result['gradient_difference']:.1%}"
    parts = [] if result["peak_mib"] is None else [mib(result["peak_mib"])]
    if result["seconds"] is not None:
        parts.append(f"{rate(result['seconds'])} s")
    return ", ".join(parts) or "done"


def _last_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The JSON objects at the end of a file that may be missing, or half written."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            lines = file.read(_TAIL_BYTES).splitlines()
    except OSError:
        return
    for line in lines:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value
