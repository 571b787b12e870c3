"""Replay the published six-level ladders: the runs that a search takes, beside bisection.

    python benchmarks/search.py [--speed]

Each ladder is one model and workload, with three seeds. The search is guided by predictions that
know nothing of that model. The tables give each level's worst peak and how many seeds ended how,
but not which, so a level's passing seeds run first: that is the order that costs a search most.

`--speed` instead counts how often whole runs advise rightly on a SIMULATED noisy trainer.
"""

import argparse
import csv
import sys
from collections import defaultdict
from itertools import product
from statistics import fmean

import common  # noqa: F401, as it puts tests/ on the path
from support.played_searches import SPEED, like_fit, noisy_search

from rlvram.estimate.benchmark.baselines import answers_of
from rlvram.estimate.calibration.estimator import Estimator
from rlvram.estimate.calibration.measurements import DATA
from rlvram.estimate.observations import benchmark_observations, published_without
from rlvram.protocols.planning.search_space import search_space
from rlvram.protocols.schema import Protocol
from rlvram.protocols.search.conclusion import conclude
from rlvram.protocols.search.rule import next_slot
from rlvram.protocols.search.runs import Run, SlotResult

TARGET_RUNS = 5
SEEDS = (0, 1, 2)
LABELS = ("within_margin", "above_margin", "memory_failure")
PROTOCOL = Protocol(
    design="search",
    search={"maximize": "vllm_gpu_memory_utilization", "max_runs": 18},
    evaluation_seeds=SEEDS,
    device_capacity_mib=40960,
    memory_margin_limit_mib=38912,
    resource_cap={
        "wall_minutes_per_allocation": 60,
        "payload_timeout_seconds": 3000,
        "maximum_reserved_gpu_hours": 18,
    },
)


def published_runs():
    """By configuration_id, a run for each seed."""
    runs = {}
    with (DATA / "transfer_configurations.csv").open(encoding="utf-8") as file:
        for row in (row for row in csv.DictReader(file) if row["study"] == "boundary"):
            name, peak = row["configuration_id"], float(row["max_completed_run_peak_mib"] or 0)
            labels = [label for label in LABELS for _ in range(int(row[f"{label}_processes"]))]
            peaks = {"within_margin": min(peak, 38912), "above_margin": peak}
            runs[name] = [
                SlotResult(name, seed, label, peaks.get(label))
                for seed, label in zip(SEEDS, labels, strict=True)
            ]
    return runs


def ladders():
    by_name = defaultdict(list)
    for each in benchmark_observations():
        if each.case.row.study == "boundary":
            by_name[each.case.model.model_id, each.case.row.workload_id].append(each.case)
    for cases in by_name.values():
        cases.sort(key=lambda case: case.row.vllm_gpu_memory_utilization)
    return by_name


def fits(runs):
    return all(run.label == "within_margin" for run in runs)


def search(cases, predictions, truth):
    rows = {case.row.configuration_id: case.row for case in cases}
    space, runs = search_space(PROTOCOL, rows, dict(zip(rows, predictions, strict=False))), []
    while slot := next_slot(space, runs):
        runs.append(Run(slot, truth[slot.configuration_id][slot.seed]))
    return conclude(space, runs).configuration_id, len(runs)


def bisection(names, truth):
    """With one seed; then the other seeds, going down a level while one of them fails."""
    low, high, ran = -1, len(names), set()

    def passes(level, seed):
        ran.add((level, seed))
        return truth[names[level]][seed].label == "within_margin"

    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle, 0) else (low, middle)
    while low >= 0 and not all(passes(low, seed) for seed in SEEDS):
        low -= 1
    return names[low] if low >= 0 else None, len(ran)


def print_speed_advice():
    space = like_fit(24, SPEED, 10, baseline="s4")
    seeds = range(2000, 3000)  # the rule was developed on lower ones
    print(f"SIMULATED: {len(seeds)} searches for each figure")
    for steps, noises in product((1, 3), ((0.04, 0.10), (0.10, 0.10))):
        kept, found = (
            fmean(noisy_search(space, seed, gain, steps, noises).basis == right for seed in seeds)
            for gain, right in ((1, "no_clear_gain"), (1.3, "faster"))
        )
        print(
            f"{steps} timed steps, noise {noises[0]:.0%} to {noises[1]:.0%}: no change where none "
            f"helps {kept:.1%}; a gain of 30% found {found:.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", action="store_true")
    if parser.parse_args().speed:
        print_speed_advice()
        return
    truth, results = published_runs(), defaultdict(list)
    for (model_id, _), cases in ladders().items():
        names = [case.row.configuration_id for case in cases]
        right = next((name for name in reversed(names) if fits(truth[name])), None)
        predictions = answers_of(Estimator(published_without(model_id)), cases)
        for method, (answer, runs) in {
            "the whole grid": (right, len(names) * len(SEEDS)),
            "plain bisection": bisection(names, truth),
            "search, no prediction": search(cases, [], truth),
            "search": search(cases, predictions, truth),
        }.items():
            results[method].append((answer == right, runs))
    print(f"{'':24}{'same answer':>12}{'mean runs':>11}{'most':>6}")
    for method, outcomes in results.items():
        same, runs = zip(*outcomes, strict=True)
        print(f"{method:24}{f'{sum(same)} of {len(same)}':>12}{fmean(runs):11.2f}{max(runs):6}")
    same, runs = zip(*results["search"], strict=True)
    sys.exit(not all(same) or fmean(runs) > TARGET_RUNS)


if __name__ == "__main__":
    main()
