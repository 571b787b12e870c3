"""Time the same jobs with this tree and with an earlier revision, in turns.

    python benchmarks/side_by_side.py [JOB ...] [--against REVISION] [--cpu] [--size 0.2]

Each tree composes its own campaigns, with the set-up code of its own benchmarks. The GPUs are
SIMULATED. A ratio is the median over the rounds, and its noise is shown as their quartiles. The
exit code is 1 if a target is missed.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median, quantiles

import diagnose
import overhead
import predict
import sampling
from common import simulated_gpus, verdict
from support.campaigns import write_protocol
from support.nvml import FakeNvml, build_library
from support.scripts import write_script

ROOT = Path(__file__).parents[1]
LEAST_ROUNDS, MOST_ROUNDS = 3, 25
ROUNDS_FOR_A_MISS = 7  # fewer rounds often make a job look slower by chance
SECONDS_A_JOB = 9  # a quick job gets more rounds, until it has taken this long
SAME_SPEED = 1.02  # two copies of one tree can differ by this ratio
SAMPLING_WARM_UP_SECONDS, SAMPLING_ROUND_SECONDS, SAMPLING_ROUNDS = 12, 6, 5
# In this tree, the first may take at most so many times as long as the second.
TARGETS = (
    ("plan, 10,000 table rows", "plan, a grid of 10,000", 1.5),
    ("export", "audit", 1.6),
    ("sampling, CPU a minute", "a bare loop, CPU a minute", 1.5),
)
SET_UP = """
import importlib, os, pathlib, sys
os.fsync = lambda _: None
module, function, folder, *numbers = sys.argv[1:]
write = getattr(importlib.import_module(module), function)
print(write(pathlib.Path(folder), *map(int, numbers)))
"""


@dataclass(frozen=True)
class Tree:
    """A copy of the source in `folder`/rlvram, and the files that it works on beside it."""

    folder: Path
    by_cpu_time: bool
    size: float

    def command(self, *arguments):
        return ["env", f"PYTHONPATH={self.folder}", sys.executable, *map(str, arguments)]

    def output(self, *arguments, cwd=None):
        done = subprocess.run(self.command(*arguments), cwd=cwd or self.folder, capture_output=True)
        if done.returncode:
            sys.exit(f"{self.folder.name}: {arguments} failed.\n{os.fsdecode(done.stderr)}")
        return os.fsdecode(done.stdout).strip()

    def seconds(self, *arguments):
        """How long an rlvram command takes."""
        clock = children_cpu_seconds if self.by_cpu_time else time.monotonic
        start = clock()
        self.output("-m", "rlvram", *arguments)
        return clock() - start


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@cache
def set_up(tree, module, function, runs, *numbers):
    """The path that a function of the tree's own benchmarks gives for this many runs."""
    folder = tree.folder / function
    folder.mkdir()
    runs = max(1, round(runs * tree.size / 100)) * 100
    benchmarks = tree.folder / "rlvram/benchmarks"
    return tree.output("-c", SET_UP, module, function, folder, runs, *numbers, cwd=benchmarks)


# Each job gives its measurements by name, as functions that return seconds.
def help_job(tree):
    return {"--help": partial(tree.seconds, "--help")}


def plan_job(tree):
    writers = {"a grid of 10,000": "paired_protocol", "10,000 table rows": "table_protocol"}
    paths = {name: set_up(tree, "scale", writer, 10_000) for name, writer in writers.items()}
    return {f"plan, {name}": partial(tree.seconds, "plan", paths[name], "--json") for name in paths}


def status_job(tree):
    campaign = set_up(tree, "scale", "finished_campaign", 2000, 1)
    return {"status": partial(tree.seconds, "status", campaign, "--json")}


def audit_job(tree):
    return {"audit": partial(tree.seconds, "audit", set_up(tree, "report", "compose", 600))}


def export_job(tree):
    campaign = set_up(tree, "report", "compose", 600)
    return audit_job(tree) | {"export": partial(tree.seconds, "export", campaign)}


def report_job(tree):
    return {"report": partial(tree.seconds, "report", set_up(tree, "report", "compose", 600))}


def predict_job(tree):
    write_script(tree.folder)
    return {
        "predict, options": partial(tree.seconds, "predict", *predict.OPTIONS),
        "predict, a script": partial(tree.seconds, "predict", "run.sh"),
    }


def fit_job(tree):
    write_script(tree.folder)
    return {"fit --dry-run": partial(tree.seconds, "fit", "run.sh", "--dry-run")}


def diagnose_job(tree):
    long_log, short_log = tree.folder / "long.log", diagnose.LOGS / "torch_oom_actor_update.log"
    diagnose.write_log(long_log, diagnose.verl_output, 20e6 * tree.size)
    return {
        "diagnose, a short log": partial(tree.seconds, "diagnose", short_log, "--exit-code=1"),
        "diagnose, 20 MB": partial(tree.seconds, "diagnose", long_log, "--exit-code=1"),
    }


def overhead_job(tree):
    protocol, out = write_protocol(tree.folder, overhead.TRAINER), tree.folder / "out"

    def seconds():
        shutil.rmtree(out, ignore_errors=True)
        options = "--executor", "local", "--out", out, "--json"
        audit = json.loads(tree.output("-m", "rlvram", "run", protocol, *options))
        return overhead.seconds_outside_a_run(audit)

    return {"local allocation, outside its run": seconds}


JOBS = {
    job.__name__.removesuffix("_job"): job
    for job in (
        *(help_job, plan_job, status_job, audit_job, export_job, report_job),
        *(predict_job, fit_job, diagnose_job, overhead_job),
    )
}


def time_in_turns(job, trees):
    """By name, each tree's seconds in each round."""
    with ThreadPoolExecutor() as pool:
        measurements = list(pool.map(job, trees))
    seconds = {name: ([], []) for name in measurements[0]}
    deadline = time.monotonic() + SECONDS_A_JOB * len(seconds)
    for number in range(MOST_ROUNDS):
        if number >= LEAST_ROUNDS and time.monotonic() > deadline:
            lowest = (ratio_quartiles(new, old)[0] for old, new in seconds.values())
            if number >= ROUNDS_FOR_A_MISS or max(lowest) <= SAME_SPEED:
                break
        for name in seconds:
            for side in (0, 1) if number % 2 else (1, 0):
                seconds[name][side].append(measurements[side][name]())
    return seconds


def time_sampling(trees):
    """The same for the CPU time of `measure`. Both trees and a bare loop run at once."""
    holder = "--", sys.executable, "-c", sampling.HOLDER
    commands = []
    for tree in trees:  # each has GPUs of its own, or it would find the other's process on them
        gpus = FakeNvml(build_library(tree.folder), tree.folder, 4)
        variables = (f"{name}={value}" for name, value in gpus.variables.items())
        commands.append(["env", *variables, *tree.command("-m", "rlvram", "measure", *holder)])
    commands.append([sys.executable, "-c", sampling.BARE_LOOP])
    rounds = []
    with ExitStack() as stack:
        processes = [stack.enter_context(sampling.running(*command)) for command in commands]
        time.sleep(SAMPLING_WARM_UP_SECONDS)
        for _ in range(SAMPLING_ROUNDS):
            before = {process: sampling.cpu_seconds(process) for process in processes}
            time.sleep(SAMPLING_ROUND_SECONDS)
            used = (sampling.cpu_seconds(process) - before[process] for process in processes)
            rounds.append([seconds * 60 / SAMPLING_ROUND_SECONDS for seconds in used])
    old, new, bare = zip(*rounds, strict=True)
    return {"sampling, CPU a minute": (old, new), "a bare loop, CPU a minute": (None, bare)}


def ratio_quartiles(seconds, baseline_seconds):
    ratios = [ours / theirs for ours, theirs in zip(seconds, baseline_seconds, strict=True)]
    return quantiles(ratios, method="inclusive")


def print_results(seconds):
    """Print one job's rows and targets. Returns whether all of them hold."""
    held = []
    for name, (old, new) in seconds.items():
        if old:
            low, ratio, high = ratio_quartiles(new, old)
            held.append(low <= SAME_SPEED)
            outcome = "within noise" if ratio > 1 and held[-1] else verdict(held[-1])
            figures = f"{median(old):7.3f} {median(new):7.3f}  {ratio:5.2f}  {low:.2f}–{high:.2f}"
            print(f"{name:34}{figures}  {len(new):6}  {outcome}")
    for name, baseline, most in TARGETS:
        if name in seconds:
            low, ratio, high = ratio_quartiles(seconds[name][1], seconds[baseline][1])
            held.append(ratio <= most)
            figures = f"{ratio:.2f} ({low:.2f}–{high:.2f}) × {baseline}"
            print(f"  {figures}; at most {most} ×: {verdict(held[-1])}")
    sys.stdout.flush()
    return all(held)


def unpack(revision, old, new):
    """This tree is copied too, so that both are imported in the same way."""
    git = ["git", "-C", ROOT]
    archive = subprocess.run([*git, "archive", revision], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git cannot unpack {revision}. Name a revision of this repository.")
    (old.folder / "rlvram").mkdir(parents=True)
    subprocess.run(["tar", "-xC", old.folder / "rlvram"], input=archive.stdout, check=True)
    listing = subprocess.check_output([*git, "ls-files", "-zco", "--exclude-standard"])
    for name in os.fsdecode(listing).split("\0"):
        if (ROOT / name).is_file():
            (copy := new.folder / "rlvram" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)


def warm_up(tree):
    """An installed package has its bytecode, so no timed command should compile any."""
    imported = tree.output("-c", "import rlvram; print(rlvram.__file__)")
    assert Path(imported).is_relative_to(tree.folder), imported
    tree.output("-m", "compileall", "-q", "-x", "/tests/", "rlvram")


def main():
    names = [*JOBS, "sampling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(names)}")
    parser.add_argument("--against", default="5871471", metavar="REVISION")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a busy machine")
    parser.add_argument("--size", type=float, default=1, help="scale campaigns and logs by this")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(names):
        parser.error(f"{', '.join(sorted(unknown))} is no job; choose from {', '.join(names)}")
    chosen = options.jobs or [name for name in names if name != "audit"]  # export times it too
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    with simulated_gpus() as scratch:
        trees = [Tree(scratch / name, options.cpu, options.size) for name in ("old", "new")]
        unpack(options.against, *trees)
        for tree in trees:
            warm_up(tree)
        clock = "CPU seconds" if options.cpu else "seconds"
        print(f"{f'{clock}, at size {options.size:g}':34}", end="")
        print(f"{options.against[:7]:>7}    this  ratio  quartiles  rounds  not slower")
        held = [
            print_results(
                time_in_turns(JOBS[name], trees) if name in JOBS else time_sampling(trees)
            )
            for name in chosen
        ]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
