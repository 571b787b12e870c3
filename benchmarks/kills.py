"""SIGKILL random processes of running campaigns, beside campaigns left alone.

    python benchmarks/kills.py [--kills 2000] [--seed 0] [--at-once 3]
    python benchmarks/kills.py --only probing --kills 1000 --at-once 8

The campaigns run on the local executor, through pynvml on the stand-in NVML. The seed decides the
pauses and the victims; where a kill lands also depends on the machine. After a kill, `rlvram run`
is repeated until every claim is taken, as a user would. Campaigns of pairs, searches by whole runs
and searches that probe take turns. kills_in_probing.py describes the last kind.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import kills_in_probing
from support.campaigns import wait_for
from support.nvml import RESERVED_MIB, FakeNvml, build_library
from support.study import Study

from rlvram.protocols.errors import InputError
from rlvram.results.audit.recompute import audit_campaign

VICTIMS = ("trainer", "sampler", "supervisor", "claim", "dispatcher", "submitter")
KINDS = PAIRS, SEARCH, PROBING = "pairs", "search", "probing"
MEAN_PAUSE_SECONDS = 0.7
# What the trainer holds for each true state, in MiB.
TRUTHS = {"within_margin": 30000, "above_margin": 39000, "memory_failure": 40000}
TRAINER = """
subprocess.Popen(["sleep", "3600"], start_new_session=True)
use(config["mib"])
if config["truth"] == "memory_failure":
    sys.exit(OUT_OF_MEMORY)
"""
FAULTS = (
    "double runs",
    "wrong labels or peaks",
    "finished results lost",
    "unresolved in a claim that no kill hit",
    "leftover processes",
    "audit problems",
    "wrong answers of searches",
    *kills_in_probing.FAULTS,
)


def write_search(study):
    truths = ["within_margin"] * 8 + ["above_margin", "memory_failure"]
    rows = [
        {"configuration_id": f"{truth}-{size}", "size": size, "mib": TRUTHS[truth], "truth": truth}
        for size, truth in enumerate(truths)
    ]
    search = {"maximize": "size", "max_runs": 14}
    study.write(
        TRAINER, design="search", search=search, configurations=rows, evaluation_seeds=[1, 2]
    )


def write_pairs(study):
    rows = [
        {"configuration_id": f"{truth}-{gpus}", "gpu_count": gpus, "mib": mib, "truth": truth}
        for truth, mib in TRUTHS.items()
        for gpus in (1, 2)
    ]
    study.write(
        TRAINER,
        design="paired",
        allocation_gpus=2,
        configurations=rows,
        evaluation_seeds=[1, 2, 3],
        cap={"max_concurrent_allocations": 3},
    )


def labelled(study):
    with suppress(InputError):  # the campaign may not be there yet
        slots = audit_campaign(study.out).slots
        return {(s.claim, s.position, s.state, s.peak_mib) for s in slots if s.state in TRUTHS}
    return set()


def kill(study, role, draw):
    """Returns the victim's pid and its ancestors', or nothing if no process has the role now."""
    with suppress(psutil.Error, IndexError):
        victim = draw.choice(study.processes(role))
        line = [victim.pid, *(parent.pid for parent in victim.parents())]
        victim.kill()
        return line
    return []


def run_campaign(study, kills_left, draw, counts):
    finished, hit_pids, submitter = set(), set(), study.start("run")
    is_search = "search" in json.loads(study.protocol.read_text())
    # A search has one run at a time for the kills to hit, where the pairs have three.
    pause_seconds = MEAN_PAUSE_SECONDS * (3 if is_search else 1)
    while submitter.poll() != 0:
        if submitter.poll() is not None:
            assert submitter.returncode != 2, f"rlvram refused to go on; see {study.folder}"
            submitter = study.start("run")
        time.sleep(draw.expovariate(1 / pause_seconds))
        finished |= labelled(study)
        role = draw.choice(VICTIMS)
        if kills_left and (line := kill(study, role, draw)):
            hit_pids.update(line)
            kills_left -= 1
            counts.update(["kills", f"  of the {role}"])
    with suppress(AssertionError):
        wait_for(lambda: not study.processes(), 30)
    counts["leftover processes"] += len(study.processes())
    counts["finished results lost"] += len(finished - labelled(study))
    count_results(study, hit_pids, counts)


def count_results(study, hit_pids, counts):
    audit = audit_campaign(study.out)
    counts["double runs"] += kills_in_probing.double_runs(study, audit)
    counts["audit problems"] += len(audit.problems)
    if answer := audit.answer:
        counts.update(["searches", *["  with an answer"] * bool(answer.configuration_id)])
        own = audit.slots_of.get(answer.configuration_id, ())
        states = {slot.state for slot in own if slot.replaced_by is None}
        is_sound = answer.finished and answer.runs <= answer.max_runs
        counts["wrong answers of searches"] += not is_sound or not states <= {"within_margin"}
    for slot in (slot for slot in audit.slots if slot.reason != "not_needed"):
        counts["slots"] += 1
        truth = slot.configuration_id.rpartition("-")[0]
        if slot.state == "unresolved":
            counts[f"  unresolved, {slot.reason}"] += 1
            number = study.record(f"claims/{slot.claim:05d}/claim.json")["allocation"]
            pid = study.record(f"allocations/{number:05d}.json")["process"]["pid"]
            counts["unresolved in a claim that no kill hit"] += pid not in hit_pids
        else:
            counts["  labelled"] += 1
            peak = None if truth == "memory_failure" else TRUTHS[truth] + RESERVED_MIB
            counts["wrong labels or peaks"] += (slot.state, slot.peak_mib) != (truth, peak)


def campaigns(folder, library, seed, kills, kinds):
    """One after another on GPUs of their own, until `kills` are sent; with none, just one."""
    folder.mkdir()
    draw, counts, nvml = random.Random(seed), Counter(), FakeNvml(library, folder)
    for index in range(len(nvml.uuids)):  # or the campaigns would wait for each other's GPUs
        nvml.set([index], uuid=f"GPU-{os.getpid():08x}-0000-4000-8000-{index:012x}")
    while not counts["campaigns"] or counts["kills"] < kills:
        kind = kinds[counts["campaigns"] % len(kinds)]
        study = Study(folder / str(counts["campaigns"]))
        study.variables |= nvml.variables | {"TMPDIR": str(folder)}
        try:
            if kind == PROBING:
                kills_in_probing.run_search(study, nvml, kills - counts["kills"], draw, counts)
            else:
                (write_search if kind == SEARCH else write_pairs)(study)
                run_campaign(study, kills - counts["kills"], draw, counts)
        finally:
            study.end_processes()
        counts["campaigns"] += 1
        faults = sum(counts[name] for name in FAULTS)
        print(
            f"{study.folder}: {counts['kills']} of {kills} kills, {faults} faults", file=sys.stderr
        )
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3, help="campaigns side by side")
    parser.add_argument("--keep", type=Path, help="an empty folder to keep the campaigns in")
    parser.add_argument("--only", choices=KINDS, help="one kind of campaign")
    options = parser.parse_args()
    kinds = [options.only] if options.only else list(KINDS)
    shares = [len(range(n, options.kills, options.at_once)) for n in range(options.at_once)]
    with (
        tempfile.TemporaryDirectory(prefix="kills") as scratch,
        ProcessPoolExecutor(options.at_once) as pool,
    ):
        root = (options.keep or Path(scratch)).absolute()
        library = build_library(root)
        jobs = [
            pool.submit(campaigns, root / str(n), library, f"{options.seed}-{n}", kills, turns)
            for n, kills in enumerate([0] * len(kinds) + shares)
            for turns in [kinds[n % len(kinds) :] + kinds[: n % len(kinds)]]
        ]
        counts = [job.result() for job in jobs]
    calm = sum(counts[: len(kinds)], Counter())
    killed = sum(counts[len(kinds) :], Counter())
    names = sorted({*calm, *killed})
    rows = [
        "campaigns",
        "searches",
        "  with an answer",
        "kills",
        *(name for name in names if name.startswith(("  of", "  during"))),
        "probes",
    ]
    rows += [
        "slots",
        *(n for n in names if n.startswith(("  labelled", "  probed", "  unresolved"))),
        "searches reopened by a late record",
        *FAULTS,
    ]
    print(f"{'simulated GPUs':42}{'left alone':>12}{'killed':>8}")
    for name in rows:
        print(f"{name:42}{calm[name]:12}{killed[name]:8}")
    sys.exit(any(calm[name] or killed[name] for name in FAULTS))


if __name__ == "__main__":
    main()
