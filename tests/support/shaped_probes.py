"""Made-up trainers of random shapes, which refuse and fail as verl's workers do."""

import json
import math
import random

from rlvram.protocols.probing import records
from rlvram.protocols.probing.choices import split_in
from rlvram.protocols.probing.history import RESPONSE_LENGTH, SPEED, ProbeSpace, Proof, Startup
from rlvram.protocols.probing.memory import LOADS
from rlvram.protocols.probing.rule import next_probe
from rlvram.protocols.probing.stages import (
    ACTOR_LOGPROB,
    ACTOR_UPDATE,
    CRITIC_UPDATE,
    CRITIC_VALUES,
    OFFLOAD_COLUMNS,
    REFERENCE_LOGPROB,
    ROLLOUT,
    SPLIT_COLUMNS,
    UPDATES,
    UTILIZATION,
    WEIGHT_SYNC,
)
from rlvram.protocols.probing.startups import next_startup

CAPACITY_MIB, LIMIT_MIB = 42_000, 40_000
ACTORS = [SPLIT_COLUMNS[stage] for stage in (ACTOR_UPDATE, ACTOR_LOGPROB, REFERENCE_LOGPROB)]
CRITICS = [SPLIT_COLUMNS[stage] for stage in (CRITIC_UPDATE, CRITIC_VALUES)]
RESTARTS = {UTILIZATION: [0.3, 0.5, 0.7, 0.8], "use_fused_kernels": [False, True]}
SHORTEST_PROMPT = 20


def padded_tokens(budget, longest, shortest):
    """The most that a micro batch within the budget holds once it is padded, by trying all."""
    counts = range(1, budget // shortest + 1)
    return max(rows * min(longest, budget - (rows - 1) * shortest) for rows in counts)


class Shaped:
    """A job with or without a critic, a reference, LoRA, padding and sequence parallelism."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.prompt, self.response = draw.choice([(32, 96), (500, 1000), (1024, 3072)])
        self.stages = [ACTOR_LOGPROB, ACTOR_UPDATE]
        self.stages += [REFERENCE_LOGPROB] * draw.randrange(2)
        self.stages += [CRITIC_VALUES, CRITIC_UPDATE] * draw.randrange(2)
        self.mini_batch = draw.choice([1, 7, 9, 12, 16, 64])
        self.step = self.mini_batch * draw.choice([1, 3])
        self.gpus, self.is_padded = draw.choice([1, 1, 2]), draw.random() < 0.3
        self.mib_per_row = {s: draw.choice([300, 2000, 6000, 20_000]) for s in self.stages}
        self.gradient = {s: draw.choice([0.01, 0.01, 0.7, None]) for s in UPDATES}
        self.same_value = [[each.dynamic for each in ACTORS[:2]]]
        if draw.random() < 0.5:  # with LoRA, the actor makes the reference's pass
            self.same_value += [list(pair) for pair in zip(*ACTORS[1:], strict=True)]
        if draw.random() < 0.5:  # the v1 trainer
            self.same_value.append([each.token_budget for each in CRITICS])
        self.followers = {ACTORS[0][n]: [each[n] for each in ACTORS[1:]] for n in (0, 2)}
        self.own = self._own_settings()
        self.offloads = OFFLOAD_COLUMNS[: 4 if CRITIC_UPDATE in self.stages else 2]
        self.switchable = [name for s in self.stages for name in SPLIT_COLUMNS[s]]
        self.switchable = [n for n in self.switchable if "critic" not in n or "tokens" in n]
        self.switchable += self.offloads if draw.random() < 0.8 else []
        self.space = self._space()

    def _own_settings(self):
        draw, longest = self.draw, self.prompt + self.response
        own = {UTILIZATION: 0.5, "use_fused_kernels": False, RESPONSE_LENGTH: self.response}
        own |= {name: draw.random() < 0.3 for name in OFFLOAD_COLUMNS}
        dynamic = draw.random() < 0.5
        sizes = [n for n in range(1, 17) if self.mini_batch % n == 0]
        for columns in (*ACTORS, *CRITICS):
            own[columns.dynamic] = is_dynamic = dynamic or columns in CRITICS
            own[columns.micro_batch] = None if is_dynamic else draw.choice(sizes)
            own[columns.token_budget] = int(longest * draw.choice([0.8, 1, 1, 2, 2, 3.3, 8, 8, 40]))
        for first, *others in self.same_value:
            own |= dict.fromkeys(others, own[first])
        return own

    def _space(self):
        draw, own, held, values = self.draw, self.own, [], {}
        on_gpus, goal = draw.random() < 0.7, draw.choice([SPEED, SPEED, SPEED, RESPONSE_LENGTH])
        if draw.random() < 0.3:
            held = draw.sample([name for name in own if own[name] is not None], 2)
        elif draw.random() < 0.3 and goal == SPEED:
            budgets = [(self.prompt + self.response) * n for n in (1, 4)]
            varied = [("actor_micro_batch", [1, 2, 3]), ("max_tokens_per_gpu", budgets)]
            values = dict([draw.choice([*varied, ("optimizer_offload", [False, True])])])
        start = dict.fromkeys(self.offloads if on_gpus else (), True)
        for columns in map(SPLIT_COLUMNS.get, self.stages):
            least = -(-(self.prompt + self.response) // self.gpus)
            start |= {columns.token_budget: least} if own[columns.dynamic] else {columns[1]: 1}
        tied = {name for group in self.same_value if set(group) & set(held) for name in group}
        start = {name: value for name, value in start.items() if name not in {*held, *tied}}
        restarts = RESTARTS if on_gpus and draw.random() < 0.4 else {}
        return ProbeSpace(goal, LIMIT_MIB, CAPACITY_MIB, on_gpus, [start], held, values, restarts)

    def settings(self, changes):
        """What verl runs with, since its config copies some values to those that are not given."""
        copied = {f: value for name, value in changes.items() for f in self.followers.get(name, ())}
        return self.own | copied | changes

    def refusal(self, stage, settings, response):
        if settings[SPLIT_COLUMNS[stage].dynamic]:
            is_short = split_in(stage, settings).size * self.gpus < self.prompt + response
            return "The budget cannot hold a sequence." * is_short
        size = settings[SPLIT_COLUMNS[stage].micro_batch]
        return "The micro batch does not divide." * (not size or self._rows(stage) % size > 0)

    def _rows(self, stage):
        return self.mini_batch if stage in UPDATES else self.step

    def _resting_mib(self, settings, loaded=()):
        return 1000 + sum(2500 for name in self.offloads if name in loaded or not settings[name])

    def peak_mib(self, stage, settings, response):
        if stage not in SPLIT_COLUMNS:
            return self._resting_mib(settings) + settings[UTILIZATION] * CAPACITY_MIB
        (dynamic, rows), longest = split_in(stage, settings), self.prompt + response
        if dynamic and self.is_padded:
            rows = padded_tokens(rows * self.gpus, longest, SHORTEST_PROMPT + 1) / longest
            rows = math.ceil(rows)
        elif dynamic:
            rows = rows * self.gpus / longest
        share = min(rows, self._rows(stage)) * longest / (self.prompt + self.response)
        return self._resting_mib(settings, LOADS.get(stage, ())) + share * self.mib_per_row[stage]

    def proof(self, changes, response=None):
        settings = self.settings(changes)
        response = response or settings[RESPONSE_LENGTH]
        peaks = {s: self.peak_mib(s, settings, response) for s in (*self.stages, WEIGHT_SYNC)}
        runs = not any(self.refusal(stage, settings, response) for stage in self.stages)
        peak = max(peaks.values())
        return Proof(changes, runs and peak <= LIMIT_MIB, peak, stage_peaks_mib=peaks)

    def search(self, seconds=7200):
        startups = []
        while wanted := next_startup(self.space, startups, seconds, 4 - len(startups)):
            startups.append(self._start_up(*wanted))
            seconds -= max((r["elapsed_seconds"] for r in startups[-1].log["results"]), default=100)
        return startups

    def _start_up(self, settings, orders):
        launched, results = self.own | settings, []
        job = records.Job(
            own=self.own,
            launched=launched,
            stages=self.stages,
            switchable=self.switchable,
            same_value=self.same_value,
            followers=self.followers,
            max_prompt_tokens=self.prompt,
            max_response_tokens=self.response,
            context_tokens=5000,
            step_sequences=dict.fromkeys(self.stages, self.step),
            divisible_sequences={stage: self._rows(stage) for stage in self.stages},
            micro_batch_unit=1,
            budget_gpus=dict.fromkeys(self.stages, self.gpus),
            padded_stages=self.stages * self.is_padded,
            step_prompts=8,
            lengths=[[SHORTEST_PROMPT, [self.response // 2, self.response // 3]]],
            loss_settings={},
            seconds_to_start=100,
        )
        log = {"job": job, "results": results, "unfinished": None, "unavailable": ""}
        while probe := next_probe(orders, job, results):
            found = self._measured(probe, launched | probe["settings"])
            now = results[-1]["elapsed_seconds"] if results else 100
            results.append(probe | found | {"elapsed_seconds": now + (found["seconds"] or 0) + 0.3})
            if found["outcome"] == records.OUT_OF_MEMORY:
                return Startup(settings, log | {"ended": False}, out_of_memory=True)
        return Startup(settings, json.loads(json.dumps(log | {"ended": True})))

    def _measured(self, probe, settings):
        stage, response = probe["stage"], probe["response_tokens"] or self.response
        found = dict.fromkeys(("peak_mib", "worker_peak_mib", "resting_mib", "seconds"))
        found |= {"outcome": records.OK, "detail": "", "moving_seconds": 0}
        found["gradient_difference"] = None
        if probe["batch"] == records.UNEVEN:
            outcome = records.OK if self.gradient[stage] else records.FAILED
            return found | {"outcome": outcome, "gradient_difference": self.gradient[stage]}
        seconds = 3 if stage == ROLLOUT else 0.5
        if stage in SPLIT_COLUMNS:
            if refusal := self.refusal(stage, settings, response):
                return found | {"outcome": records.FAILED, "detail": refusal}
            dynamic, size = split_in(stage, settings)
            rows = size * self.gpus / self.response * 2 if dynamic else size
            seconds = 0.05 * (probe["sequences"] or 2) * (1 + 2 / min(rows, self._rows(stage)))
        peak = self.peak_mib(stage, settings, response)
        if peak > CAPACITY_MIB:
            return found | {"outcome": records.OUT_OF_MEMORY}
        seconds *= self.draw.lognormvariate(0, 0.03)
        return found | {
            "peak_mib": peak,
            "resting_mib": self._resting_mib(settings),
            "seconds": seconds,
        }
