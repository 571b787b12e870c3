"""Simulated verl jobs on eight 80 GB GPUs, whose true step times and peaks are known.

They are shaped like the median of public verl logs: a step of 120 s, of which generation is 57%,
the update 23%, and each log-probability pass 6.5%. Every timing has 4% to 10% noise, and each
start-up has an offset of its own. The curves are made up. Nothing here was measured on a GPU.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from rlvram.protocols.probing import records
from rlvram.protocols.probing.stages import (
    ACTOR_LOGPROB,
    ACTOR_UPDATE,
    REFERENCE_LOGPROB,
    ROLLOUT,
    SPLIT_COLUMNS,
    UTILIZATION,
    WEIGHT_SYNC,
)

GPUS, CAPACITY_MIB, LIMIT_MIB = 8, 81559, 77481
PROMPT_CAP, RESPONSE_CAP = 512, 1536
LONGEST = PROMPT_CAP + RESPONSE_CAP
PROMPTS, RESPONSES, MINI_BATCHES = 256, 8, 4
SEQUENCES = PROMPTS * RESPONSES // GPUS  # of one GPU, in a step
STAGES = (ACTOR_LOGPROB, REFERENCE_LOGPROB, ACTOR_UPDATE)
SHARES = {ROLLOUT: 0.57, ACTOR_UPDATE: 0.23, ACTOR_LOGPROB: 0.065, REFERENCE_LOGPROB: 0.065}
SHARES |= {WEIGHT_SYNC: 0.03, "other": 0.04}
OFFLOADS = ("parameter_offload", "optimizer_offload")
MICRO_BATCHES = [2**n for n in range(7)]
BUDGETS = [LONGEST * 2**n for n in range(7)]
RESTARTS = {
    UTILIZATION: [percent / 100 for percent in range(30, 95, 5)],
    "rollout_tp_size": [1, 2, 4],
    "enforce_eager": [False, True],
    "max_num_seqs": [64, 128, 256, 512, 1024],
    "use_fused_kernels": [False, True],
}
SAME_VALUE = ["use_dynamic_bsz", "rollout_logprob_dynamic_bsz"]
FOLLOWERS = {
    "use_dynamic_bsz": [SPLIT_COLUMNS[stage].dynamic for stage in STAGES[:2]],
    "max_tokens_per_gpu": [SPLIT_COLUMNS[stage].token_budget for stage in STAGES[:2]],
}
FIRST_STEP_FACTOR, START_UP_OFFSET = 1.31, 0.015
_CONTEXT_MIB = 2500

# In the first two, no change helps.
KINDS = FLAT, TUNED, CAUTIOUS, TOO_LARGE = "flat", "tuned", "cautious", "too_large"


class Job:
    """One job's truth. `flat`: all settings are equally fast. `tuned`: the user's are the fastest.

    `cautious`: the user's fit, with room to spare. `too_large`: they do not fit at the cap.
    """

    def __init__(self, seed, kind, step_seconds=120, split_changes_loss=False):
        self.seed, self.kind, self.split_changes_loss = seed, kind, split_changes_loss
        draw = random.Random(f"job {seed}")
        self.noise = draw.uniform(0.04, 0.10)
        self.start_seconds = 40 + 87 * draw.lognormvariate(0, 0.3)  # imports, then verl's own
        self.mean_tokens = draw.uniform(500, 1100)
        self.weights_mib = draw.uniform(6000, 16000)  # in the engine, unsharded
        self.state_mib = {"parameter_offload": self.weights_mib / 4}
        self.state_mib["optimizer_offload"] = self.weights_mib / 2
        update = draw.uniform(1.0, 3.5)
        self.mib_per_token = {s: update * draw.uniform(0.4, 0.7) for s in STAGES}
        self.mib_per_token[ACTOR_UPDATE] = update
        self.cache_wanted_mib = draw.uniform(15000, 70000)
        # How much each setting matters for speed.
        matters = 0 if kind == FLAT else 1
        self.half_speed_tokens = {s: matters * draw.uniform(300, 1500) for s in STAGES}
        self.packing_cost = matters * draw.uniform(0, 0.06)
        self.move_seconds = {name: matters * draw.uniform(0.5, 2) for name in OFFLOADS}
        self.waiting_cost = matters * draw.uniform(0.2, 0.6)
        self.eager_cost = matters * draw.uniform(0.15, 0.6)
        self.cost_of_doubling_tp = matters * draw.uniform(-0.05, 0.25)
        self.fused_cost = matters * draw.uniform(-0.08, 0.05)

        self.work = dict.fromkeys(SHARES, 1.0)
        self.own = self._cautious_settings(draw)
        whole = step_seconds * draw.lognormvariate(0, 0.25)
        for stage, share in SHARES.items():
            self.work[stage] = whole * share / self.working_seconds(stage, self.own)
        if kind == TUNED:
            self.own = self._fastest()
        elif kind == TOO_LARGE:
            self.own = self._too_large(draw)

    def _cautious_settings(self, draw):
        while True:
            dynamic, size = draw.random() < 0.4, draw.randrange(3)
            own = {
                UTILIZATION: draw.choice([0.4, 0.5, 0.6, 0.7]),
                "rollout_tp_size": draw.choice([1, 2, 2]),
                "enforce_eager": draw.random() < 0.2,
                "max_num_seqs": draw.choice([128, 256, 1024, 1024]),
                "use_fused_kernels": False,
                **dict.fromkeys(OFFLOADS, draw.random() < 0.4),
            }
            for stage in STAGES:
                values = dynamic, MICRO_BATCHES[size], BUDGETS[size]
                own.update(zip(SPLIT_COLUMNS[stage], values, strict=True))
            if self.fits(own):
                return own

    def _too_large(self, draw):
        own, columns = dict(self.own), SPLIT_COLUMNS[draw.choice([*STAGES, ACTOR_UPDATE])]
        for micro_batch, budget in zip(MICRO_BATCHES, BUDGETS, strict=True):
            own |= {columns.micro_batch: micro_batch, columns.token_budget: budget}
            if not self.fits(own):
                return own
        raise AssertionError("the largest size always passes the limit")

    def micro_batch_tokens(self, stage, settings, sequence_tokens, fill=1.0):
        columns = SPLIT_COLUMNS[stage]
        if settings[columns.dynamic]:
            mini_batch_tokens = sequence_tokens * SEQUENCES / MINI_BATCHES
            return min(fill * settings[columns.token_budget], mini_batch_tokens)
        return settings[columns.micro_batch] * sequence_tokens

    def cache_mib(self, settings):
        """What the engine's share leaves for its KV cache."""
        weights = self.weights_mib / settings["rollout_tp_size"]
        return settings[UTILIZATION] * CAPACITY_MIB - weights - 6 * settings["max_num_seqs"]

    def resting_mib(self, settings):
        return _CONTEXT_MIB + sum(self.state_mib[n] for n in OFFLOADS if not settings[n])

    def peak_mib(self, stage, settings, sequence_tokens=LONGEST):
        if stage in (ROLLOUT, WEIGHT_SYNC):
            graphs = 0 if settings["enforce_eager"] else 1500
            awake = self.resting_mib(settings) + settings[UTILIZATION] * CAPACITY_MIB + graphs
            return awake + (2048 if stage == WEIGHT_SYNC else 2 * settings["max_num_seqs"])
        state = self.resting_mib(settings | {"parameter_offload": False})
        if stage == ACTOR_UPDATE:
            state = self.resting_mib(dict.fromkeys(OFFLOADS, False)) + self.weights_mib / 4
        tokens = self.micro_batch_tokens(stage, settings, sequence_tokens)
        per_token = self.mib_per_token[stage] * (0.6 if settings["use_fused_kernels"] else 1)
        return state + per_token * tokens * (1 + tokens / 400_000)  # the allocator wastes more

    def working_seconds(self, stage, settings):
        """A stage of a whole step, without the time that offload takes."""
        if stage == ROLLOUT:
            served = min(self.cache_mib(settings) / self.cache_wanted_mib, 1)
            served = max(0.05, min(served, settings["max_num_seqs"] / SEQUENCES))
            factor = served**-self.waiting_cost * (1 + self.eager_cost * settings["enforce_eager"])
            factor *= (1 + self.cost_of_doubling_tp) ** math.log2(settings["rollout_tp_size"])
        elif stage in STAGES:
            tokens = self.micro_batch_tokens(stage, settings, self.mean_tokens, fill=0.9)
            factor = 1 + self.half_speed_tokens[stage] / tokens
            factor *= 1 + self.packing_cost * settings[SPLIT_COLUMNS[stage].dynamic]
            factor *= 1 + self.fused_cost * settings["use_fused_kernels"]
        else:
            factor = 1
        return self.work[stage] * factor

    def moving_seconds(self, stage, settings):
        moved = {ACTOR_UPDATE: OFFLOADS, ACTOR_LOGPROB: OFFLOADS[:1], WEIGHT_SYNC: OFFLOADS[:1]}
        return sum(self.move_seconds[name] for name in moved.get(stage, ()) if settings[name])

    def stage_seconds(self, stage, settings):
        return self.working_seconds(stage, settings) + self.moving_seconds(stage, settings)

    def step_seconds(self, settings):
        return sum(self.stage_seconds(stage, settings) for stage in SHARES)

    def fits(self, settings, stages=(ROLLOUT, WEIGHT_SYNC, *STAGES)):
        peaks = (self.peak_mib(stage, settings) for stage in stages)
        return self.cache_mib(settings) > 1000 and max(peaks) <= LIMIT_MIB

    @cached_property
    def best_step_seconds(self):
        return self.step_seconds(self._fastest())

    def _fastest(self):
        """The fastest of all the settings that a search may try, and that fit."""
        found = []
        for fused, *offloads in product([False, True], repeat=3):
            base = self.own | dict(zip(OFFLOADS, offloads, strict=True))
            base["use_fused_kernels"] = fused
            columns = [name for name in RESTARTS if name != "use_fused_kernels"]
            combinations = product(*(RESTARTS[name] for name in columns))
            engines = [base | dict(zip(columns, each, strict=True)) for each in combinations]
            base = self._fastest_in(ROLLOUT, engines, also=WEIGHT_SYNC)
            for dynamic, reference_dynamic in product([False, True], repeat=2):
                settings = base and base | dict.fromkeys(SAME_VALUE, dynamic)
                settings = settings and settings | {"ref_logprob_dynamic_bsz": reference_dynamic}
                for stage in STAGES:
                    settings = settings and self._fastest_in(stage, self._splits(stage, settings))
                found += [settings] if settings else []
        return min(found, key=self.step_seconds)

    def _fastest_in(self, stage, choices, also=None):
        fitting = [each for each in choices if self.fits(each, (stage, also or stage))]
        return min(fitting, key=lambda each: self.stage_seconds(stage, each), default=None)

    def _splits(self, stage, settings):
        columns = SPLIT_COLUMNS[stage]
        if settings[columns.dynamic]:
            splits = [settings | {columns.token_budget: budget} for budget in BUDGETS]
        else:
            splits = [settings | {columns.micro_batch: size} for size in MICRO_BATCHES]
        return [each for each in splits if stage != ACTOR_UPDATE or not self.changes_loss(each)]

    def changes_loss(self, settings):
        columns = SPLIT_COLUMNS[ACTOR_UPDATE]
        size = columns.token_budget if self.own[columns.dynamic] else columns.micro_batch
        is_own = all(settings[name] == self.own[name] for name in (columns.dynamic, size))
        return self.split_changes_loss and not is_own


@dataclass
class StartUp:
    """One process of a job. It keeps the clock, and answers probes as verl's workers would."""

    job: Job
    launched: dict
    number: int

    def __post_init__(self):
        self.draw = random.Random(f"start-up {self.job.seed} {self.number}")
        self.offsets = {stage: self.draw.lognormvariate(0, START_UP_OFFSET) for stage in SHARES}
        self.seconds = self.job.start_seconds * self.draw.lognormvariate(0, 0.1)
        self.calls = Counter()

    def timed(self, stage, seconds, noise=None):
        noise = noise or self.draw.lognormvariate(0, self.job.noise)
        warm_up = 1 if self.calls[stage] else FIRST_STEP_FACTOR
        self.calls[stage] += 1
        seconds *= noise * warm_up * self.offsets[stage]
        self.seconds += seconds
        return seconds

    def step(self):
        """The seconds of each stage of a whole step. Its lengths slow all of them together."""
        noise = self.draw.lognormvariate(0, self.job.noise)
        seconds = {
            stage: self.timed(stage, self.job.stage_seconds(stage, self.launched), noise)
            for stage in SHARES
        }
        return seconds | {"step": sum(seconds.values())}

    def peak_mib(self, stage, settings, sequence_tokens=LONGEST):
        peak = self.job.peak_mib(stage, settings, sequence_tokens)
        return round(peak * self.draw.lognormvariate(0, 0.002))

    def generate(self, settings, prompts):
        """Fewer prompts do not fill the cache, and still wait for their longest response."""
        share, job = min(1, prompts / PROMPTS), self.job
        roomy = settings | {UTILIZATION: 10, "max_num_seqs": SEQUENCES}
        alone, crowded = (job.working_seconds(ROLLOUT, each) for each in (roomy, settings))
        waiting = max(1, crowded / alone * share**job.waiting_cost)
        return self.timed(ROLLOUT, alone * (0.4 + 0.6 * share) * waiting)

    def described(self):
        """Generate a cut-down batch, and describe the job as the trainer does."""
        self.generate(self.launched, PROMPTS // 16)
        mean, columns = round(self.job.mean_tokens), list(self.job.own)
        lengths = [(200, [mean - 200 + 40 * (n - 4) for n in range(RESPONSES)])] * (PROMPTS // 16)
        mode = "seq-mean-token-sum-norm" if self.job.split_changes_loss else "token-mean"
        return records.Job(
            own=self.job.own,
            launched={name: self.launched[name] for name in columns},
            stages=list(STAGES),
            switchable=[name for name in columns if name not in RESTARTS],
            same_value=[SAME_VALUE],
            followers=FOLLOWERS,
            max_prompt_tokens=PROMPT_CAP,
            max_response_tokens=RESPONSE_CAP,
            context_tokens=32768,
            step_sequences=dict.fromkeys(STAGES, SEQUENCES),
            divisible_sequences=dict.fromkeys(STAGES, SEQUENCES // MINI_BATCHES),
            micro_batch_unit=1,
            budget_gpus=dict.fromkeys(STAGES, 1),
            step_prompts=PROMPTS,
            lengths=lengths,
            loss_settings={"actor_rollout_ref.actor.loss_agg_mode": mode},
            seconds_to_start=self.seconds,
        )

    def probe(self, probe):
        job, stage, settings = self.job, probe["stage"], self.launched | probe["settings"]
        tokens = {records.REAL: job.mean_tokens * 1.2, records.UNEVEN: 64}.get(probe["batch"])
        tokens = tokens or PROMPT_CAP + (probe["response_tokens"] or RESPONSE_CAP)
        peak, moving = self.peak_mib(stage, settings, tokens), job.moving_seconds(stage, settings)
        if probe["batch"] == records.UNEVEN:
            peak = job.resting_mib(settings) + 1000
        if stage == ROLLOUT:
            seconds = self.generate(settings, probe["sequences"] or PROMPTS)
        else:
            share = 1
            if stage in STAGES and probe["batch"] == records.REAL:
                share = (probe["sequences"] or SEQUENCES) / SEQUENCES
            elif stage in STAGES:
                filled = job.micro_batch_tokens(stage, settings, tokens)
                share = (2 if probe["batch"] == records.WORST_CASE else 0.2) * filled
                share /= SEQUENCES * job.mean_tokens
            moving *= self.draw.lognormvariate(0, job.noise)
            seconds = self.timed(stage, share * job.working_seconds(stage, settings)) + moving
        self.seconds += moving + 1  # emptying the caches, and the round trip through Ray
        difference = None
        if probe["batch"] == records.UNEVEN:
            difference = 0.8 if job.changes_loss(settings) else self.draw.uniform(0, 0.005)
        fits = peak <= CAPACITY_MIB
        return probe | {
            "outcome": records.OK if fits else records.OUT_OF_MEMORY,
            "detail": "",
            "peak_mib": peak if fits else None,
            "worker_peak_mib": peak - _CONTEXT_MIB if fits else None,
            "resting_mib": job.resting_mib(settings) if fits else None,
            "seconds": seconds if fits else None,
            "moving_seconds": moving,
            "gradient_difference": difference,
            "elapsed_seconds": self.seconds,
        }
