"""A made-up trainer with straight lines for its peaks, which answers the real rule of probing."""

import json
import math
import random
from dataclasses import dataclass, field

from rlvram.protocols.probing import records
from rlvram.protocols.probing.history import SPEED, ProbeSpace, Startup
from rlvram.protocols.probing.rule import next_probe
from rlvram.protocols.probing.stages import (
    ACTOR_LOGPROB,
    ACTOR_UPDATE,
    ROLLOUT,
    SPLIT_COLUMNS,
    UTILIZATION,
    WEIGHT_SYNC,
)
from rlvram.protocols.probing.startups import next_startup

from .shaped_probes import padded_tokens

CAPACITY_MIB, LIMIT_MIB = 42_000, 40_000
PROMPT, RESPONSE, MEAN_TOKENS, SEQUENCES = 256, 768, 500, 16
STATE_MIB = {"parameter_offload": 2000, "optimizer_offload": 4000}
OWN = {
    "use_dynamic_bsz": False,
    "actor_micro_batch": 2,
    "max_tokens_per_gpu": 2048,
    "rollout_logprob_dynamic_bsz": False,
    "rollout_logprob_micro_batch": 2,
    "rollout_logprob_max_tokens": 2048,
    UTILIZATION: 0.5,
    **dict.fromkeys(STATE_MIB, False),
}
START = {"actor_micro_batch": 1, "rollout_logprob_micro_batch": 1}
START |= {"max_tokens_per_gpu": 1024, "rollout_logprob_max_tokens": 1024}


@dataclass
class Toy:
    own: dict = field(default_factory=dict)
    job: dict = field(default_factory=dict)  # keys of the Job to replace
    update_mib_per_token: float = 3.0
    logprob_mib_per_token: float = 1.0
    room_mib: float = CAPACITY_MIB  # a probe that needs more runs out of memory
    half_speed_tokens: float = 1000  # 0: all splits are equally fast
    gradient_difference: float | None = 0.01  # None: the comparison fails
    cliff_tokens: float = float("inf")  # an update of so many runs out of memory, with no warning
    cache_gain: float = 0  # the generation's time goes with the utilization to minus this power
    moving_seconds: float = 0
    noise: float = 0.02
    offset: float = 0
    seed: int = 0

    def __post_init__(self):
        self.own, self.draw = OWN | self.own, random.Random(self.seed)

    def tokens(self, stage, settings, length):
        dynamic, micro_batch, budget = (settings[name] for name in SPLIT_COLUMNS[stage])
        if dynamic and stage in self.job.get("padded_stages", ()):
            return length * min(SEQUENCES, math.ceil(padded_tokens(budget, length, 101) / length))
        return budget if dynamic else micro_batch * length

    def resting_mib(self, settings):
        return 1000 + sum(mib for name, mib in STATE_MIB.items() if not settings[name])

    def peak_mib(self, stage, settings, response=None):
        if stage not in SPLIT_COLUMNS:
            return self.resting_mib(settings) + settings[UTILIZATION] * CAPACITY_MIB
        tokens = self.tokens(stage, settings, PROMPT + (response or RESPONSE))
        if stage == ACTOR_LOGPROB:
            resting = self.resting_mib(settings | {"parameter_offload": False})
            return resting + self.logprob_mib_per_token * tokens
        return 9000 + self.update_mib_per_token * tokens + 1e6 * (tokens >= self.cliff_tokens)

    def fits(self, changes, response=None):
        stages = (ACTOR_LOGPROB, ACTOR_UPDATE, ROLLOUT)
        return all(self.peak_mib(s, self.own | changes, response) <= LIMIT_MIB for s in stages)

    def working_seconds(self, stage, settings, sequences=SEQUENCES):
        if stage not in SPLIT_COLUMNS:
            return 10 * settings[UTILIZATION] ** -self.cache_gain if stage == ROLLOUT else 1
        tokens = min(self.tokens(stage, settings, MEAN_TOKENS), SEQUENCES * MEAN_TOKENS)
        each = 0.1 if stage == ACTOR_UPDATE else 0.03
        return each * sequences * (1 + self.half_speed_tokens / tokens)

    def step_seconds(self, changes):
        stages = (ACTOR_LOGPROB, ACTOR_UPDATE, ROLLOUT, WEIGHT_SYNC)
        seconds = {stage: self.working_seconds(stage, self.own | changes) for stage in stages}
        return seconds | {"step": sum(seconds.values())}

    def start_up(self, settings, orders):
        launched = self.own | settings
        if self.peak_mib(ROLLOUT, launched) > CAPACITY_MIB:
            return Startup(settings, None, out_of_memory=True)
        job, results = self._job(launched), []
        offset = self.draw.lognormvariate(0, self.offset)
        log = {"job": job, "results": results, "unfinished": None, "unavailable": ""}
        while probe := next_probe(orders, job, results):
            results.append(self._result(probe, launched, results, offset))
            if results[-1]["outcome"] == records.OUT_OF_MEMORY:
                return Startup(settings, log | {"ended": False}, out_of_memory=True)
        return Startup(settings, json.loads(json.dumps(log | {"ended": True})))

    def search(self, seconds=7200, runs=6, **space):
        """Probe until the rule wants no more. This gives the space and the start-ups."""
        on_gpus = space.get("on_gpus", False)
        start = START | dict.fromkeys(STATE_MIB, True) if on_gpus else START
        start = {name: start[name] for name in start if name not in space.get("held", ())}
        usual = ProbeSpace(SPEED, LIMIT_MIB, CAPACITY_MIB, on_gpus, [start], [], {}, {})
        space, startups, self.orders = usual._replace(**space), [], []
        while wanted := next_startup(space, startups, seconds, runs - len(startups)):
            self.orders.append(json.loads(json.dumps(wanted.orders, allow_nan=False)))
            startups.append(self.start_up(wanted.settings, self.orders[-1]))
            seconds -= max((r["elapsed_seconds"] for r in results_of(startups[-1:])), default=100)
        return space, startups

    def _job(self, launched):
        stages = [ACTOR_LOGPROB, ACTOR_UPDATE]
        return {
            "own": self.own,
            "launched": {name: launched[name] for name in self.own},
            "stages": stages,
            "switchable": [name for name in OWN if name != UTILIZATION],
            "same_value": [["use_dynamic_bsz", "rollout_logprob_dynamic_bsz"]],
            "followers": {"max_tokens_per_gpu": ["rollout_logprob_max_tokens"]},
            "max_prompt_tokens": PROMPT,
            "max_response_tokens": RESPONSE,
            "context_tokens": 32768,
            "step_sequences": dict.fromkeys(stages, SEQUENCES),
            "divisible_sequences": dict.fromkeys(stages, SEQUENCES),
            "micro_batch_unit": 1,
            "budget_gpus": dict.fromkeys(stages, 1),
            "step_prompts": 8,
            "lengths": [[100, [300, 500]]] * 2,
            "loss_settings": {},
            "seconds_to_start": 100,
        } | self.job

    def _result(self, probe, launched, results, offset):
        stage, settings, batch = probe["stage"], launched | probe["settings"], probe["batch"]
        peak = self.peak_mib(stage, settings, probe["response_tokens"])
        seconds = self.working_seconds(stage, settings, probe["sequences"] or 2)
        seconds *= offset * self.draw.lognormvariate(0, self.noise)
        if not any((r["stage"], r["batch"]) == (stage, batch) for r in results):
            seconds *= 2  # the first call compiles
        moving = self.moving_seconds * sum(settings[name] for name in STATE_MIB)
        moving *= stage == ACTOR_UPDATE
        outcome = records.OK if peak <= self.room_mib else records.OUT_OF_MEMORY
        if batch == records.UNEVEN:
            outcome = records.FAILED if self.gradient_difference is None else records.OK
        is_measured = outcome == records.OK and batch != records.UNEVEN
        now = results[-1]["elapsed_seconds"] if results else 100
        return probe | {
            "outcome": outcome,
            "detail": "",
            "peak_mib": peak if is_measured else None,
            "worker_peak_mib": None,
            "resting_mib": self.resting_mib(settings) if is_measured else None,
            "seconds": seconds + moving if is_measured else None,
            "moving_seconds": moving,
            "gradient_difference": self.gradient_difference if batch == records.UNEVEN else None,
            "elapsed_seconds": now + seconds + moving + 0.3,
        }


def results_of(startups):
    return [result for each in startups if each.log for result in each.log["results"]]
