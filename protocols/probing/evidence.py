"""Put together what all the start-ups of a search have found."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .choices import Choices, Offload
from .engines import FUSED_KERNELS, Engine, Speeds, engine_in
from .history import ProbeSpace, Startup
from .loss import Gradients
from .memory import DOUBT, Case, Memory
from .records import FAILED, OK, OUT_OF_MEMORY, REAL, UNEVEN, Job, ProbeResult, Settings
from .stages import ROLLOUT, SPLIT_COLUMNS, WEIGHT_SYNC
from .timings import Timings, rollout_growth

AWAKE = (ROLLOUT, WEIGHT_SYNC)
# What an untried engine is feared to add: for CUDA graphs and for another tensor parallel size, as
# shares of the card, and for each further sequence a few copies of a row of logits.
_GRAPHS, _REGROUPING, _SEQUENCE_MIB = 0.025, 0.005, 2.0


class Probed(NamedTuple):
    """A start-up that reached its probes. Each result names all its columns."""

    startup: Startup
    job: Job
    results: list[ProbeResult]
    engine: Engine
    fused: Any


class Study(NamedTuple):
    """What is known of the training stages, with fused kernels or without."""

    source: Probed  # the start-up that gave its timings
    results: list[ProbeResult]  # those that hold for another start-up too
    choices: Choices
    memory: Memory
    gradients: Gradients
    timings: Timings


def probed_startups(startups: Sequence[Startup]) -> list[Probed]:
    found = []
    for startup in startups:
        if not startup.log or not (job := startup.log["job"]):
            continue
        results, unfinished = list(startup.log["results"]), startup.log["unfinished"]
        if unfinished and not startup.interrupted:
            ended: Any = {**dict.fromkeys(ProbeResult.__annotations__), **unfinished}
            ended.update(outcome=OUT_OF_MEMORY if startup.out_of_memory else FAILED)
            ended.update(detail="The start-up ended in it.", moving_seconds=0, elapsed_seconds=0)
            results.append(ended)
        launched = job["launched"]
        results = [{**each, "settings": {**launched, **each["settings"]}} for each in results]
        found.append(
            Probed(startup, job, results, engine_in(launched), launched.get(FUSED_KERNELS))
        )
    return found


class Evidence:
    """The findings of at least one start-up that reached its probes."""

    def __init__(self, space: ProbeSpace, startups: Sequence[Startup]) -> None:
        self.space, self.probed = space, probed_startups(startups)
        # A CPU's generation is slow, and says nothing of a GPU's. Only the proof runs it again.
        self._awake = AWAKE if space.on_gpus else (WEIGHT_SYNC,)
        self.own = self.probed[0].job["own"]
        self.own_engine, self.own_fused = engine_in(self.own), self.own.get(FUSED_KERNELS)
        self.studies = {
            fused: self._study(fused) for fused in dict.fromkeys(p.fused for p in self.probed)
        }
        self.main = self.studies.get(self.own_fused) or next(iter(self.studies.values()))
        self.choices = self.main.choices
        self.engines = {
            engine: self._engine_memory(engine)
            for engine in dict.fromkeys(p.engine for p in self.probed)
        }
        self.unstarted = [
            (engine_in({**self.own, **each.settings}), each)
            for each in startups
            if not (each.log and each.log["job"])
        ]
        self.prompts, self.speeds = self._speeds()
        timings, stages = self.main.timings, (*self.choices.stages, WEIGHT_SYNC)
        self.moving_seconds = {
            offload: math.fsum(timings.moving_seconds(s, offload, self.main.memory) for s in stages)
            for offload in self.choices.offloads
        }

    def values(self, column: str) -> list[Any]:
        """The values that another start-up may give a column, the script's own among them."""
        space, own = self.space, self.own.get(column)
        listed = space.values.get(column) or space.restarts.get(column, [])
        return [own] if own is None or column in space.held else sorted({*listed, own})

    def shorter_context(self) -> Settings:
        """The max_model_len without which the engine's KV cache was too small, if there is one."""
        launch = self.main.source.startup.settings
        was_too_small = any(each.cache_too_small for _, each in self.unstarted)
        return {
            name: launch[name] for name in ["max_model_len"] if name in launch and was_too_small
        }

    def is_ruled_out(self, engine: Engine) -> bool:
        """Whether this engine, or one that needs no more, has failed for memory."""
        for failed, startup in self.unstarted:
            is_as_bad = startup.out_of_memory and engine.needs_as_much_as(failed)
            if startup.cache_too_small:
                is_as_bad = engine.has_no_more_cache_than(failed)
            if is_as_bad and engine not in self.engines:
                return True
        launched = [Case(stage, None, self.choices.launched_offload) for stage in AWAKE]
        return any(
            tried != engine and engine.needs_as_much_as(tried) and memory.is_barred(case, True)
            for tried, memory in self.engines.items()
            for case in launched
        )

    def awake_peak(self, engine: Engine, offload: Offload, hopeful: bool = False) -> float:
        """The peak while the engine is awake. A tenth more utilization is a tenth of the card."""
        if engine in self.engines:
            return self._awake_peak(engine, offload, hopeful)
        known = [each for each in self.engines if math.isfinite(self._awake_peak(each, offload))]
        if not known or not self.space.on_gpus:
            return 0 if hopeful else math.inf
        nearest = min(
            known, key=lambda each: self._feared_mib(each, engine) + self._feared_mib(engine, each)
        )
        peak = self._awake_peak(nearest, offload, hopeful)
        peak += ((engine.utilization or 0) - (nearest.utilization or 0)) * self.space.capacity_mib
        return (
            peak - self._feared_mib(engine, nearest)
            if hopeful
            else peak + self._feared_mib(nearest, engine)
        )

    def awake_fits(self, engine: Engine, offload: Offload) -> bool | None:
        limit_mib = self.space.limit_mib
        if self.is_ruled_out(engine):
            return False
        if engine in self.engines:
            found = [self.engines[engine].fits(Case(stage, None, offload)) for stage in self._awake]
            return False if False in found else (None if None in found else True)
        return False if self.awake_peak(engine, offload, True) > limit_mib * (1 + DOUBT) else None

    def asleep_mib(self, engine: Engine, study: Study) -> float:
        """What this engine leaves on the device asleep, beyond what lay under the study's peaks."""
        offload = study.choices.launched_offload
        mine = self.engines[engine].resting_mib.get(offload) if engine in self.engines else None
        theirs = self.engines[study.source.engine].resting_mib.get(offload)
        return max(0, mine - theirs) if mine is not None and theirs is not None else 0

    def rollout_seconds(self, engine: Engine) -> float:
        """The expected generation of a whole step."""
        if not self.speeds.measured:
            return self.main.timings.rollout_seconds()
        return self.speeds.expected_seconds(engine) * self.rollout_scale()

    def rollout_scale(self) -> float:
        return (
            rollout_growth(self.choices.job["step_prompts"] / self.prompts) if self.prompts else 1
        )

    def _awake_peak(self, engine: Engine, offload: Offload, hopeful: bool = False) -> float:
        return max(self.engines[engine].peak(Case(s, None, offload), hopeful) for s in self._awake)

    def _feared_mib(self, tried: Engine, engine: Engine) -> float:
        share = _GRAPHS if tried.eager and not engine.eager else 0
        share += _REGROUPING if tried.tensor_parallel != engine.tensor_parallel else 0
        more = max(0, (engine.sequences or 0) - (tried.sequences or 0))
        return float(share * self.space.capacity_mib + more * _SEQUENCE_MIB)

    def _study(self, fused: Any) -> Study:
        def timed_then_probed(each: Probed) -> tuple[int, int]:
            batches = [r["batch"] for r in each.results if r["stage"] in SPLIT_COLUMNS]
            return batches.count(REAL), len(batches)

        space, family = self.space, [each for each in self.probed if each.fused == fused]
        source = max(reversed(family), key=timed_then_probed)
        choices = Choices(source.job, space.held, space.values)
        results = [
            result
            for each in self.probed
            for result in each.results
            if result["stage"] in SPLIT_COLUMNS
            if result["batch"] == UNEVEN
            or (each.fused == fused and result["outcome"] != OK)
            or (each.fused == fused and each.engine == source.engine and result["batch"] != REAL)
        ]
        memory = Memory(choices, results, space.limit_mib, space.capacity_mib)
        gradients, timings = Gradients(choices, results), Timings(choices, source.results)
        return Study(source, results, choices, memory, gradients, timings)

    def _engine_memory(self, engine: Engine) -> Memory:
        results = [r for each in self.probed if each.engine == engine for r in each.results]
        space, state_mib = self.space, self.main.memory.state_mib
        return Memory(self.choices, results, space.limit_mib, space.capacity_mib, state_mib)

    def _speeds(self) -> tuple[int, Speeds]:
        """How many prompts the start-ups are compared on, and their times for those."""
        prompts, timed = 0, []
        for each in self.probed:
            rollouts = Timings(self.choices, [r for r in each.results if r["stage"] == ROLLOUT])
            for count, _ in rollouts.rollouts[1:2]:
                prompts = prompts or count
            logs = [math.log(seconds) for n, seconds in rollouts.rollouts[1:] if n == prompts]
            if logs:
                timed.append((each.engine, logs))
        per_gpu = min(self.choices.job["step_sequences"].values(), default=1)
        return prompts, Speeds(timed, per_gpu, self.space.capacity_mib)
