"""Play the rule of a search against a made-up trainer, with no process and no clock."""

import json
import random
from functools import cache
from pathlib import Path
from statistics import fmean

from rlvram.protocols.planning.load import plan_from_content
from rlvram.protocols.planning.search_space import search_space
from rlvram.protocols.search.conclusion import conclude
from rlvram.protocols.search.rule import next_slot
from rlvram.protocols.search.runs import Run, SlotResult

LIMIT, CAPACITY, SEEDS = 38912, 40960, (1, 2, 3)
TIMEOUT_SECONDS, BETWEEN_RUNS_SECONDS = 3000, 5
SPEED = "tokens_per_second"


def plan_of(configurations, maximize="size", hours=1000, keys=(), **search):
    protocol = {
        "trainer": {"command": ["true"]},
        "design": "search",
        "search": {"maximize": maximize, **search},
        "configurations": configurations,
        "evaluation_seeds": SEEDS,
        "device_capacity_mib": CAPACITY,
        "memory_margin_limit_mib": LIMIT,
        "resource_cap": {
            "wall_minutes_per_allocation": 60,
            "payload_timeout_seconds": TIMEOUT_SECONDS,
            "maximum_reserved_gpu_hours": hours,
        },
        **dict(keys),
    }
    return plan_from_content(json.dumps(protocol).encode(), Path("/study.json"))


def space_of(plan, predictions=()):
    return search_space(plan.protocol, plan.configurations, dict(predictions))


@cache
def sizes(count=32, maximize="size", max_runs=None, **search):
    rows = [
        {"configuration_id": f"s{size}", "size": size, "total_training_steps": 2}
        for size in range(1, count + 1)
    ]
    return plan_of(rows, maximize, max_runs=max_runs, **search)


def like_fit(count, maximize="size", max_runs=10, **search):
    """The space of a search with the keys that `fit` writes, over the sizes s1 and up."""
    search |= {"one_allocation": True, "worst_case": True, "least_seeds": 1}
    return space_of(sizes(count, maximize, max_runs, **search))


def size_of(slot):
    return int(slot.configuration_id[1:])


def result_of(slot, facts):
    """A run's result. It has the label that its peak earns, or none without a peak."""
    peak = facts.get("peak_mib")
    if peak and peak > CAPACITY:
        facts = {"label": "memory_failure", "reason": "gpu_memory", "seconds": facts.get("seconds")}
    elif peak:
        label = "within_margin" if peak <= LIMIT else "above_margin"
        facts = {"label": label, "reason": "completed", **facts}
    return SlotResult(slot.configuration_id, slot.seed, **facts)


def played(space, trainer, seconds=None, earlier=()):
    """Give the conclusion and all runs after one allocation. `trainer` gives a result's fields."""
    runs = list(earlier)
    while slot := next_slot(space, runs, seconds):
        result = result_of(slot, trainer(slot))
        if seconds is not None:
            if result.seconds > seconds:
                result = result_of(slot, {"reason": "no_time_left", "seconds": seconds})
            seconds -= result.seconds + BETWEEN_RUNS_SECONDS
        runs.append(Run(slot, result))
        assert len(runs) <= space.max_runs
    assert sum(run.chosen.replaces is not None for run in runs) <= space.spare_runs
    return conclude(space, runs), runs


def noisy_search(space, seed, gain, steps=1, noises=(0.04, 0.10)):
    """Sizes from 8 up have the gain. Each step has noise, and each run an offset of 2%."""
    draw = random.Random(seed)
    noise = draw.uniform(*noises)

    def trainer(slot):
        speed = 1000 * (gain if size_of(slot) >= 8 else 1) * draw.lognormvariate(0, 0.02)
        speeds = [speed * draw.lognormvariate(0, noise) for _ in range(steps)]
        return {"peak_mib": 9000, "tokens_per_second": fmean(speeds), "step_speeds": speeds}

    return played(space, trainer)[0]
