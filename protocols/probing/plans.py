"""Find the whole settings that should fit, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import climb
from .choices import Offload, Split, offload_in, split_in
from .engines import FUSED_KERNELS, Engine, engine_in
from .evidence import AWAKE, Evidence, Study
from .history import Proof
from .memory import DOUBT, Case
from .records import Settings
from .stages import ACTOR_UPDATE, ROLLOUT, SPLIT_COLUMNS, UTILIZATION, WEIGHT_SYNC

# What speed is traded for, as shares of a step: a changed column, and a stage's whole headroom.
CHANGE_COST, _HEADROOM_COST = 0.003, 0.002
_LOSS_COST = 1e4  # an update that trains differently: more than all other changes together
_EQUAL = 0.005  # of a step: the most that noise may hide between splits that count as equally fast
_AWAKE_TOO = (*AWAKE, "validation", "initializing")


class Plan(NamedTuple):
    """A value for everything that a search may change."""

    fused: Any
    engine: Engine
    offload: Offload
    splits: dict[str, Split]


class Leeway(NamedTuple):
    """What a plan may do when nothing else fits."""

    tight: bool = False  # use all of the margin, and a utilization that was not tried
    small_step: bool = False  # after a failed proof, be only lighter, and not by all it lacked
    change_loss: bool = False
    blame_update: bool = False  # for a failed weight sync, and leave the engine as it is


_NO_LEEWAY = Leeway()


class _Ceiling(NamedTuple):
    """What a failed proof showed of one stage."""

    stage: str
    tokens: int
    expected_mib: float
    lacking_mib: float


class _Option(NamedTuple):
    cost: float
    columns: Settings
    splits: dict[str, Split]


def plan_of(evidence: Evidence, changes: Settings) -> Plan:
    settings = {**evidence.own, **changes}
    splits = {stage: split_in(stage, settings) for stage in evidence.choices.stages}
    return Plan(settings.get(FUSED_KERNELS), engine_in(settings), offload_in(settings), splits)


def changes_of(evidence: Evidence, plan: Plan) -> Settings:
    more = {**plan.engine.columns(), FUSED_KERNELS: plan.fused, **evidence.shorter_context()}
    return evidence.choices.changes(plan.splits, plan.offload, more)


def peaks_of(evidence: Evidence, plan: Plan) -> dict[str, float]:
    """Each training stage's expected worst-case peak, and under ROLLOUT the awake engine's."""
    study = evidence.studies.get(plan.fused, evidence.main)
    asleep_mib = evidence.asleep_mib(plan.engine, study)
    peaks = {
        stage: study.memory.peak(Case(stage, split, plan.offload)) + asleep_mib
        for stage, split in plan.splits.items()
    }
    return {**peaks, ROLLOUT: evidence.awake_peak(plan.engine, plan.offload)}


class Planner:
    """Ranks plans by a step's seconds, with a small cost for each change and for less headroom."""

    def __init__(
        self, evidence: Evidence, proofs: Sequence[Proof] = (), leeway: Leeway = _NO_LEEWAY
    ) -> None:
        self.evidence, self.leeway = evidence, leeway
        self.step_seconds = evidence.main.timings.step_seconds()
        self.room_mib = evidence.space.limit_mib * (1 if leeway.tight else 1 - DOUBT)
        self.failed = [proof for proof in proofs if not proof.fits]
        self._ceilings = list(_ceilings(evidence, self.failed, leeway))
        self._trainings: dict[Any, _Option | None] = {}

    def plans(self, change_cost: float = CHANGE_COST) -> list[tuple[float, Plan]]:
        """The best splits for each engine, offload and kind of kernel, the cheapest first."""
        evidence, found = self.evidence, []
        for offload in evidence.choices.offloads:
            for engine in self.engines(offload):
                for fused in evidence.studies:
                    costed = self.plan(fused, engine, offload, change_cost)
                    if costed and all(
                        changes_of(evidence, costed[1]) != p.changes for p in self.failed
                    ):
                        found.append(costed)
        return sorted(found, key=lambda each: each[0])

    def plan(
        self, fused: Any, engine: Engine, offload: Offload, change_cost: float = CHANGE_COST
    ) -> tuple[float, Plan] | None:
        """The best training to go with this engine, whether or not the engine fits."""
        evidence, study = self.evidence, self.evidence.studies[fused]
        key = fused, offload, evidence.asleep_mib(engine, study), change_cost
        if key not in self._trainings:
            self._trainings[key] = self._training(study, *key[1:])
        training = self._trainings[key]
        if not training:
            return None
        changed = sum(mine != own for mine, own in zip(engine, evidence.own_engine))
        changed += len(offload ^ evidence.choices.own_offload) + (fused != evidence.own_fused)
        cost = (
            training.cost
            + evidence.rollout_seconds(engine)
            + changed * change_cost * self.step_seconds
        )
        return cost + evidence.moving_seconds[offload], Plan(
            fused, engine, offload, training.splits
        )

    def solved(self, engine: Engine, offload: Offload) -> Engine | None:
        """This engine with the largest utilization that should fit."""
        for utilization in reversed(self.evidence.values(UTILIZATION)):
            each = engine._replace(utilization=utilization)
            if self.has_room(each, offload):
                return each
        return None

    def has_room(self, engine: Engine, offload: Offload) -> bool:
        peak = self.evidence.awake_peak(engine, offload)
        is_inside = peak <= self.room_mib and self._is_lighter(ROLLOUT, 0, peak)
        return is_inside and self.evidence.awake_fits(engine, offload) is not False

    def engines(self, offload: Offload) -> Iterator[Engine]:
        evidence, own = self.evidence, self.evidence.own_engine
        starved = [plan_of(evidence, p.changes).engine for p in self.failed if p.cache_too_small]
        engines = dict.fromkeys([own, *evidence.engines])
        if self.leeway.tight:
            for tried in evidence.engines:
                lower = self.solved(tried, offload)
                if lower and (lower.utilization or 0) < (tried.utilization or 0):
                    engines[lower] = None
        # What needs no more than the script's own is as safe as that, unless that is known to fail.
        is_as_own = offload >= evidence.choices.own_offload and (
            evidence.awake_fits(own, evidence.choices.own_offload) is not False
            and self._is_lighter(ROLLOUT, 0, evidence.awake_peak(own, offload))
        )
        for engine in engines:
            is_starved = any(engine.has_no_more_cache_than(each) for each in starved)
            if not is_starved and ((engine == own and is_as_own) or self.has_room(engine, offload)):
                yield engine

    def _training(
        self, study: Study, offload: Offload, asleep_mib: float, change_cost: float
    ) -> _Option | None:
        """The cheapest splits that agree in the columns that verl ties together."""
        choices, partial = study.choices, [_Option(0, {}, {})]
        for number, stage in enumerate(choices.stages):
            options = self._options(study, stage, offload, asleep_mib, change_cost)
            later = [
                name
                for other in choices.stages[number + 1 :]
                for column in SPLIT_COLUMNS[other]
                for name in choices.equals(column)
            ]
            best: dict[Any, _Option] = {}  # by the values that bind the later stages
            for before in partial:
                for cost, columns, splits in options:
                    if all(before.columns.get(n, value) == value for n, value in columns.items()):
                        columns = {**before.columns, **columns}
                        key = tuple(columns.get(name) for name in later)
                        if key not in best or before.cost + cost < best[key].cost:
                            best[key] = _Option(
                                before.cost + cost, columns, {**before.splits, **splits}
                            )
            partial = list(best.values())
        return partial[0] if partial else None

    def _options(
        self, study: Study, stage: str, offload: Offload, asleep_mib: float, change_cost: float
    ) -> list[_Option]:
        """The splits that a stage may have, each with its cost."""
        choices, memory, own = study.choices, study.memory, study.choices.own[stage]
        peaks = self._fitting(study, stage, offload, asleep_mib)
        seconds, options = self._seconds(study, stage, list(peaks)), []
        for split, peak in peaks.items():
            columns = choices.columns(stage, split)
            changed = (split != own) + (split.dynamic != own.dynamic)
            share = changed * change_cost + _HEADROOM_COST * peak / memory.limit_mib
            share += 0 if study.gradients.is_allowed(stage, split) else _LOSS_COST
            cost = seconds[split] + share * self.step_seconds
            options.append(_Option(cost, columns, {stage: split}))
        return options

    def _fitting(
        self, study: Study, stage: str, offload: Offload, asleep_mib: float
    ) -> dict[Split, float]:
        """The allowed splits that should fit, each with its expected peak."""
        choices, memory, own = study.choices, study.memory, study.choices.own[stage]
        # What needs no more than the script's own is as safe as that, unless that is known to fail.
        own_is_safe = (
            study is self.evidence.main
            and offload >= choices.own_offload
            and asleep_mib <= DOUBT * memory.limit_mib
            and memory.own_fits(stage) is not False
        )
        passed, peaks = climb.fitted(memory, stage), {}
        for split in (each for each in choices.splits[stage] if each in passed or each == own):
            case = Case(stage, split, offload)
            peak = memory.peak(case) + asleep_mib
            fits = (split == own and own_is_safe) or (memory.fits(case) and peak <= self.room_mib)
            is_allowed = self.leeway.change_loss or study.gradients.is_allowed(stage, split)
            if fits and is_allowed and self._is_lighter(stage, memory.tokens(case), peak):
                peaks[split] = min(peak, memory.limit_mib)
        return peaks

    def _seconds(self, study: Study, stage: str, splits: list[Split]) -> dict[Split, float]:
        """Each split's time. Those within the noise of the fastest are all given the same."""
        choices, main = study.choices, self.evidence.main
        own, found = choices.own[stage], {}
        timed = {split: each for split in splits if (each := study.timings.working(stage, split))}
        if own in timed and study is main:  # the others' lead may be a drift of the machine
            timed = {s: timed[s] for s in timed if s == own or main.timings.in_turns(stage, own, s)}
        fastest = min(timed.values(), default=None)
        for split in splits:
            if split in timed and fastest:
                noise = math.hypot(fastest.error, timed[split].error) * fastest.seconds
                floor = fastest.seconds + min(noise, _EQUAL * self.step_seconds)
                # Of many that were each timed a few times, the fastest was probably lucky.
                found[split] = max(timed[split].seconds * (1 + timed[split].error / 2), floor)
                if study is not main:  # another process and batch: a small lead may be their offset
                    found[split] *= main.choices.mean_tokens / choices.mean_tokens
                    found[split] *= 1 + self.evidence.speeds.offset / 2
            elif split == own and study is main:
                found[split] = 0  # no gain on it can be shown
            else:  # a last resort, and then the nearest to the script's own
                ratio = choices.tokens(stage, split) / choices.tokens(stage, own)
                found[split] = self.step_seconds * (2 + abs(math.log(ratio)))
        return found

    def _is_lighter(self, stage: str, tokens: int, peak: float) -> bool:
        """Whether a stage needs enough less than it did in each proof that it failed."""
        for ceiling in self._ceilings:
            if ceiling.stage != stage:
                continue
            saved = ceiling.expected_mib - peak  # not a number if neither is known
            is_lighter = tokens <= ceiling.tokens and saved >= ceiling.lacking_mib
            if self.leeway.small_step:
                is_lighter = tokens < ceiling.tokens or (tokens == ceiling.tokens and saved > 1)
            if not is_lighter:
                return False
        return True


def _ceilings(evidence: Evidence, failed: list[Proof], leeway: Leeway) -> Iterator[_Ceiling]:
    space, failed_syncs = evidence.space, 0
    for proof in (each for each in failed if not each.cache_too_small):
        plan = plan_of(evidence, proof.changes)
        peaks = peaks_of(evidence, plan)
        lacks = lacking(space.limit_mib, space.capacity_mib, proof, peaks)
        sync_mib = (proof.stage_peaks_mib or {}).get(WEIGHT_SYNC, 0)
        if proof.failed_stage == WEIGHT_SYNC or sync_mib > space.limit_mib:
            # verl 0.8 wakes the engine while torch still caches what the update used.
            failed_syncs += 1
            if ACTOR_UPDATE in plan.splits and (failed_syncs > 1 or leeway.blame_update):
                lacks.setdefault(ACTOR_UPDATE, lacks[ROLLOUT])
                if leeway.blame_update:
                    del lacks[ROLLOUT]
        for stage, lacking_mib in lacks.items():
            tokens = (
                evidence.choices.tokens(stage, plan.splits[stage]) if stage in plan.splits else 0
            )
            yield _Ceiling(stage, tokens, peaks[stage], lacking_mib)


def lacking(
    limit_mib: float, capacity_mib: float, proof: Proof, expected: dict[str, float]
) -> dict[str, float]:
    """By how much each stage of a failed proof passed the limit, at least."""
    found: dict[str, float] = {}
    seen = dict(proof.stage_peaks_mib or {})
    if proof.failed_stage:
        seen[proof.failed_stage] = max(capacity_mib, limit_mib + 1)
    fullest = max(expected, key=expected.__getitem__)
    for stage, peak in seen.items():
        blamed = ROLLOUT if stage in _AWAKE_TOO else stage if stage in expected else fullest
        if peak > limit_mib:
            found[blamed] = max(found.get(blamed, 0), peak - limit_mib)
    return found or {fullest: max(1, (proof.peak_mib or capacity_mib) - limit_mib)}
