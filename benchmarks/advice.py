"""How often a search's advice is right, on SIMULATED jobs whose best settings are known.

    python benchmarks/advice.py [--searches N] [--first-seed N] [--step-seconds S] [--whole-runs]

The rules are the real ones, with two hours and ten runs. tests/support/simulated_jobs.py makes up
the jobs and their noise. The rules were developed on the seeds below 1000, so these start there.
"""

import argparse
import sys
from statistics import fmean, median

from common import verdict
from support import simulated_jobs as jobs
from support.simulated_searches import search

TARGET_UNCHANGED, TARGET_NEAR_BEST, NEAR = 0.95, 0.90, 1.03


def is_unchanged(found):
    return found.answer == found.job.own


def slowness(found):
    """The answer's true step time, as a multiple of the best candidate's."""
    job = found.job
    return job.step_seconds(found.answer) / job.best_step_seconds if found.answer else float("inf")


def interval_holds(found):
    job, speedup = found.job, found.conclusion.speedup
    gain = job.step_seconds(job.own) / job.step_seconds(found.answer)
    return speedup["low"] <= gain <= speedup["high"]


def print_kind(kind, searches):
    timed = [s for s in searches if s.conclusion.speedup and not is_unchanged(s)]
    print(
        f"{kind:10} unchanged {fmean(map(is_unchanged, searches)):6.1%}"
        f"  within 3% of the best {fmean(slowness(s) <= NEAR for s in searches):6.1%}"
        f"  (median {median(map(slowness, searches)):.3f})"
        f"  no answer {sum(s.answer is None for s in searches)}"
        f"  too large {sum(bool(s.answer) and not s.job.fits(s.answer) for s in searches)}"
        f"  true gain in its interval {sum(map(interval_holds, timed))}/{len(timed)}"
        f"  {fmean(len(s.runs) for s in searches):.1f} start-ups"
        f" in {fmean(s.seconds for s in searches) / 60:.0f} min"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200, help="of each of four kinds of job")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--step-seconds", type=float, default=120)
    parser.add_argument("--whole-runs", action="store_true")
    options = parser.parse_args()
    print(f"SIMULATED: {options.searches} searches of each kind")
    found = {}
    for number, kind in enumerate(jobs.KINDS):
        first = options.first_seed + number * options.searches
        made = (jobs.Job(first + n, kind, options.step_seconds) for n in range(options.searches))
        found[kind] = [search(job, options.whole_runs) for job in made]
        print_kind(kind, found[kind])
    unchanged = fmean(map(is_unchanged, found[jobs.FLAT] + found[jobs.TUNED]))
    near_best = fmean(slowness(s) <= NEAR for s in found[jobs.CAUTIOUS] + found[jobs.TOO_LARGE])
    held = unchanged >= TARGET_UNCHANGED, near_best >= TARGET_NEAR_BEST
    print(f"No change is advised where none helps: {unchanged:.1%}. 95% {verdict(held[0])}")
    print(f"Within 3% of the best elsewhere: {near_best:.1%}. 90% {verdict(held[1])}")
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
