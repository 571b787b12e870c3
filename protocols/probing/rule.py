"""Choose the next probe of a start-up. The choice depends on its arguments alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from . import climb, lengths, race
from .choices import Choices, Split
from .clock import LEAST_PROBES, Clock
from .engines import FUSED_KERNELS
from .history import RESPONSE_LENGTH
from .intervals import mean, scatter
from .loss import Gradients
from .memory import Case, Memory
from .records import REAL, UNEVEN, WORST_CASE, Job, Probe, ProbeOrders, ProbeResult
from .stages import ROLLOUT, UPDATES, WEIGHT_SYNC
from .timings import USUAL_NOISE, Timings, rollout_growth

# By when each kind of probe ends, as a share of the time aimed at.
_CLIMBING, _TUNING_BEFORE_ROLLOUTS = 0.35, 0.55
_ROLLOUT_ERROR = 0.018  # finer than this, the offset between two start-ups hides a difference
_TUNING_STEPS = 10  # close calls between splits are given up after the time of so many steps
_MOST_PROBES = 400

Wish = tuple["Probe | None", "float | None"]  # a probe, and its share; None if advice needs it


def next_probe(orders: ProbeOrders, job: Job, results: Sequence[ProbeResult]) -> Probe | None:
    """The probe to run after these, or None when the start-up has found what it can."""
    if len(results) >= _MOST_PROBES:
        return None
    agenda = _Agenda(orders, job, results)
    for probe, share in agenda.wishes():
        if probe and agenda.clock.allows(probe, share):
            return probe
    return None


class _Agenda:
    """Everything that a start-up would still like to probe, the most needed first."""

    def __init__(self, orders: ProbeOrders, job: Job, results: Sequence[ProbeResult]) -> None:
        self.orders, self.job, self.results = orders, job, results
        self.choices = choices = Choices(job, orders["held"], orders["values"])
        known = [*orders["earlier"], *results]
        self.memory = Memory(choices, known, orders["limit_mib"], orders["capacity_mib"])
        self.gradients = Gradients(choices, known)
        self.timings = Timings(choices, results)
        self.clock = Clock(orders, choices, results)

    def wishes(self) -> Iterator[Wish]:
        yield from self._groundwork()
        if self.orders["goal"] == RESPONSE_LENGTH:
            yield from self._longest_responses()
        elif self.orders.get("tune", True):
            yield from self._own_settings()
            if seconds := self.orders.get("seconds_with_proof"):
                self.clock.keep_for_proof(seconds, self.timings)
            yield from self._holding_length()
            yield from self._larger_splits()
            if self._compares_rollout():
                yield from self._timings(_TUNING_BEFORE_ROLLOUTS)
                yield from self._rollouts()
            yield from self._timings(1.0)
        yield from self._rollouts()

    def _groundwork(self) -> Iterator[Wish]:
        """The updates first, as a weight sync must follow one. Then the engine, and the rest."""
        choices, memory = self.choices, self.memory
        for stage in choices.stages:
            if stage in UPDATES and all(each["stage"] != stage for each in self.results):
                yield self._probe(climb.lightest(memory, stage)), None
        if self.orders["on_gpus"] or choices.own_offload != choices.launched_offload:
            yield from ((self._probe(case), None) for case in climb.offload_trials(memory))
        sync = Case(WEIGHT_SYNC, None, choices.launched_offload)
        if sync not in memory.measured and not memory.is_barred(sync):
            yield self._probe(sync), None
        if self.orders["on_gpus"] and not self.timings.rollouts:
            yield self._rollout(max(1, len(self.job["lengths"]))), None
        for offload in (choices.own_offload, choices.offloads[0]):
            case = sync._replace(offload=offload)
            if case not in memory.measured and memory.may_try(case):
                yield self._probe(case), None
        for stage in choices.stages:
            if self.orders.get("tune", True) and all(c.stage != stage for c in memory.measured):
                yield self._probe(climb.lightest(memory, stage)), None

    def _longest_responses(self) -> Iterator[Wish]:
        for stage in self.choices.stages:
            yield self._probe(climb.second_point(self.memory, stage)), None
            own = self.choices.own[stage]
            yield self._probe(climb.towards(self.memory, stage, own.dynamic, own.size, True)), None
        wanted = lengths.goal_lengths(self.choices, self.orders["values"].get(RESPONSE_LENGTH))
        yield self._probe(lengths.next_length(self.memory, self.choices.stages, wanted)), None

    def _own_settings(self) -> Iterator[Wish]:
        """See whether they fit. If not, find what does."""
        choices, memory = self.choices, self.memory
        for stage, own in choices.own.items():
            yield self._probe(climb.towards(memory, stage, own.dynamic, own.size, True)), None
        for stage, own in choices.own.items():
            case = Case(stage, own, choices.own_offload)
            if memory.fits(case) is None and case not in memory.measured and memory.may_try(case):
                yield self._probe(case), None
        for stage in memory.too_large():
            yield from ((self._probe(case), None) for case in climb.offload_trials(memory))
            own, passed = choices.own[stage], climb.fitted(memory, stage)
            if not passed:
                yield self._probe(climb.towards(memory, stage, not own.dynamic, None, False)), None
            nearest = [split for split in passed if split.dynamic == own.dynamic] or list(passed)
            for case in climb.skipped(memory, stage):
                if case.split and case.split > max(nearest, default=Split(False, 0)):
                    yield self._probe(case), None
            for split in nearest[-1:]:
                yield self._check(passed[split]), None

    def _holding_length(self) -> Iterator[Wish]:
        memory, shorter = self.memory, lengths.shorter_lengths(self.choices)
        yield self._probe(lengths.next_length(memory, memory.too_large(), shorter)), None

    def _larger_splits(self) -> Iterator[Wish]:
        choices, memory, gradients = self.choices, self.memory, self.gradients
        for stage in choices.stages:
            # An early comparison saves the whole climb where the split changes the loss.
            if gradients.largest(stage) is None and not gradients.is_closed(stage):
                yield from ((self._check(c), 1.0) for c in climb.fitted(memory, stage).values())
        stages = [stage for stage in choices.stages if not self.gradients.is_closed(stage)]
        for switch in (False, True):
            kinds = ((stage, choices.own[stage].dynamic != switch) for stage in stages)
            cases = [climb.towards(memory, stage, kind, None, False) for stage, kind in kinds]
            for case in sorted(filter(None, cases), key=memory.tokens):
                yield self._probe(case), _CLIMBING
        for stage in stages:
            yield from ((self._probe(case), _CLIMBING) for case in climb.skipped(memory, stage))

    def _timings(self, share: float) -> Iterator[Wish]:
        """Time each split once, and within this share of the time also the close calls."""
        choices, job = self.choices, self.job
        # With other kernels than the script's, its own splits are entrants like any other.
        is_own_kernel = job["launched"].get(FUSED_KERNELS) == job["own"].get(FUSED_KERNELS)
        own = choices.own if is_own_kernel else {}
        passed = {stage: climb.fitted(self.memory, stage) for stage in choices.stages}
        counts = {stage: self._sequences(stage, list(passed[stage])) for stage in choices.stages}
        entrants = {
            stage: [
                split for split in passed[stage] if self._is_entrant(stage, split, counts[stage])
            ]
            for stage in choices.stages
        }

        def timing(stage: str, split: Split) -> Probe | None:
            case = passed[stage][split]
            return self._check(case) or self._probe(case, REAL, counts[stage])

        for stage, split in race.opening(self.timings, entrants, own):
            yield timing(stage, split), None if self.orders["on_gpus"] else 1.0
        yield from ((timing(*each), 1.0) for each in race.untimed(self.timings, entrants, own))
        share = min(share, self.clock.share_of(_TUNING_STEPS * self.timings.step_seconds()))
        for stage, split in race.close_calls(self.timings, entrants, own):
            yield timing(stage, split), share
        if self.orders.get("compare_kernels"):
            for stage, split in race.blurred_leaders(self.timings, entrants):
                yield timing(stage, split), share
        if len(self.results) < LEAST_PROBES:  # so few are cheap, and they narrow the interval
            each = [(stage, split) for stage in entrants for split in entrants[stage]]
            each.sort(key=lambda pair: self.timings.calls[pair[0]].get(pair[1], 0))
            yield from ((timing(*pair), 1.0) for pair in each)

    def _is_entrant(self, stage: str, split: Split, sequences: int) -> bool:
        divides = split.dynamic or sequences % split.size == 0
        is_choice = split in self.choices.splits[stage]
        return is_choice and divides and self.gradients.may_be_allowed(stage, split)

    def _sequences(self, stage: str, splits: list[Split]) -> int:
        """The fewest sequences to replay that give each split a few full micro batches."""
        if stage in self.timings.sequences:
            return self.timings.sequences[stage]
        whole, choices = self.job["divisible_sequences"][stage], self.choices
        sizes = [split.size for split in splits if not split.dynamic]
        gpus = self.job["budget_gpus"].get(stage, 1)
        budgets = [split.size * gpus for split in splits if split.dynamic]
        least = max(2 * max(sizes, default=1), 4 * max(budgets, default=0) / choices.mean_tokens)
        unit = math.lcm(self.job["micro_batch_unit"], *sizes)
        return min(whole, unit * math.ceil(least / unit))

    def _compares_rollout(self) -> bool:
        """The first start-up does so only if time would be left for another to compare it with."""
        if "rollout_prompts" in self.orders or not self.orders.get("compare_rollout"):
            return "rollout_prompts" in self.orders
        another = self.clock.start + 3 * min(self.timings.rollout_seconds(), self.clock.end / 16)
        return self.clock.end - self.clock.aim > another

    def _rollouts(self) -> Iterator[Wish]:
        if not self.timings.rollouts:
            return
        (warm_up_prompts, warm_up_seconds), *timed = self.timings.rollouts
        prompts = timed[0][0] if timed else self.orders.get("rollout_prompts")
        if not prompts:
            prompts = self.job["step_prompts"]
            while prompts >= 2 * warm_up_prompts and (
                warm_up_seconds * rollout_growth(prompts / warm_up_prompts) > self.clock.end / 10
            ):
                prompts //= 2
        logs = [math.log(seconds) for _, seconds in timed]
        # A start-up that is only for other kernels has an engine that another has timed.
        is_known = self.orders.get("tune") and not self.orders.get("compare_rollout")
        if len(logs) < (2 if self._compares_rollout() else 0 if is_known else 1):
            yield self._rollout(prompts), None
        elif self._compares_rollout():
            squares, degrees = scatter([logs])
            error = math.sqrt((squares + 3 * USUAL_NOISE**2) / (degrees + 3) / len(logs))
            behind = mean(logs) - math.log(self.orders.get("rollout_to_beat_seconds", math.inf))
            if error > _ROLLOUT_ERROR and behind < 2 * (error + _ROLLOUT_ERROR):
                yield self._rollout(prompts), 1.0

    def _rollout(self, prompts: int) -> Probe | None:
        case = Case(ROLLOUT, None, self.choices.launched_offload)
        return None if self.memory.is_barred(case) else self._probe(case, REAL, prompts)

    def _check(self, case: Case) -> Probe | None:
        is_wanted = case.split and self.gradients.wants_check(case.stage, case.split)
        return self._probe(case, UNEVEN) if is_wanted else None

    def _probe(
        self, case: Case | None, batch: str = WORST_CASE, sequences: int | None = None
    ) -> Probe | None:
        settings = self.choices.probe_settings(*case[:3]) if case else None
        if case is None or settings is None:
            return None
        return Probe(
            stage=case.stage,
            settings=settings,
            batch=batch,
            sequences=sequences,
            response_tokens=case.response_tokens,
        )
