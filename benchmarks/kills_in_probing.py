"""The part of kills.py that kills searches which probe, each looping inside one allocation.

The trainer follows the real rule of probing on a simulated job. Each allocation is what
`rlvram claim` runs, forked from this process, because starting Python anew after every kill would
take most of the time. A dead allocation is followed at once, while its supervisor may still live.

In half of the searches, the kills end once as many runs are hit as there are spare slots. Those
must end with an answer. The others may be hit until their runs are spent.
"""

import json
import multiprocessing
import os
import sys
from collections import Counter
from contextlib import suppress

import psutil
from support.campaigns import launches, wait_for
from support.probing_searches import probes_done, true_outcome, write_probing_search
from support.simulated_jobs import KINDS, Job
from support.study import ROLES

from rlvram.orchestrator import preflight  # noqa: F401 - so that no fork has to import it
from rlvram.orchestrator.allocation import earlier_runs, time_advice  # noqa: F401
from rlvram.orchestrator.inputs import held  # noqa: F401
from rlvram.orchestrator.job import run_claim
from rlvram.results.audit.recompute import audit_campaign

FAULTS = (
    *("probes lost", "no answer although spares were left"),
    *("searches left unfinished", "saves left behind"),
)
# `job` stands for all of the others at once, as when a node fails. That leaves no exit record.
VICTIMS = ("trainer", "sampler", "supervisor", "claim", "job")
SPARES, MOST_ALLOCATIONS = 2, 200
MEAN_PAUSE_SECONDS = 0.6
TRAINER = """
from pathlib import Path
subprocess.Popen(["sleep", "3600"], start_new_session=True)
run = Path(os.environ["RLVRAM_CONFIG"]).parent
if json.loads((run / "launch.json").read_text())["purpose"] == "proof":
    (run.parents[2] / f"work/{run.parent.name}-1/save").mkdir(parents=True)
train(config, probe_seconds=0.02)
"""


def run_search(study, nvml, kills_left, draw, counts):
    job = Job(draw.randrange(10**6), draw.choice(KINDS))
    cap = {"maximum_reserved_gpu_hours": 10**4}
    study.protocol = write_probing_search(
        study.folder, TRAINER, job.seed, job.kind, cap, max_runs=8
    )
    most_hit = draw.choice([SPARES, MOST_ALLOCATIONS])
    spared = draw.randrange(2)  # runs that end before the kills begin, so that proofs are hit too
    finished, hit = {}, set()
    for _ in range(MOST_ALLOCATIONS):
        awaited = _runs_without_exit(study)
        allocation = multiprocessing.get_context("fork").Process(
            target=_allocate, args=[study, nvml]
        )
        allocation.start()
        while _lasts_until_a_kill(study, allocation, draw):
            finished |= _stored_results(study)
            role = draw.choice(VICTIMS)
            may_kill = kills_left and len(finished) >= spared and len(hit) < most_hit
            if may_kill and _kill(allocation.pid, role):
                kills_left -= 1
                purpose = _note_hit(study, hit)
                counts.update(["kills", f"  of the {role}", f"  during {purpose}"])
                if role == "job":
                    study.end_processes()  # the scheduler's part, with the trainer's daemon
        if allocation.exitcode < 0:
            continue
        assert allocation.exitcode == 0, f"rlvram did not go on; see {study.folder}"
        with suppress(AssertionError):
            wait_for(lambda: not study.processes(), 30)
        # A dead allocation's supervisor may record its run after the next has found nothing to do.
        if awaited <= _runs_without_exit(study) or audit_campaign(study.out).answer.finished:
            break
        counts["searches reopened by a late record"] += 1
    counts["leftover processes"] += len(study.processes())
    _count_results(study, job, finished, hit, counts)


def _runs_without_exit(study):
    runs = study.out.glob("claims/*/run-1")
    return {run for run in runs if not (run / "exit.json").exists()}


def double_runs(study, audit):
    """How many more times the trainer started than slots were launched for it."""
    starts = Counter((name, seed) for name, seed, _ in launches(study.protocol))
    slots = Counter((slot.configuration_id, slot.seed) for slot in audit.slots if slot.folder)
    return (starts - slots).total()


def _allocate(study, nvml):
    os.environ.update(study.variables)
    nvml.load_in_this_process()
    with (study.folder / "claims.log").open("a", buffering=1) as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
        protocol = str(study.protocol)
        end = run_claim(protocol, 0, study.out, None, False, None, lambda t: print(t, file=log))
        print(end["reason"], end["detail"], file=log)
    sys.exit(end["reason"] not in ("completed", "not_needed"))


def _lasts_until_a_kill(study, allocation, draw):
    """Wait for a random moment. Most of the time goes to idle checks, so a third aim at a run."""
    pause_seconds = draw.expovariate(1 / MEAN_PAUSE_SECONDS)
    if draw.random() < 1 / 3:
        before = len(launches(study.protocol))
        while allocation.is_alive() and len(launches(study.protocol)) == before:
            allocation.join(0.05)
        pause_seconds /= 3
    allocation.join(pause_seconds)
    return allocation.is_alive()


def _kill(pid, role):
    """Returns whether a process had the role."""
    with suppress(psutil.Error):
        claim = psutil.Process(pid)
        victims = [claim] if role in ("claim", "job") else []
        for child in claim.children(recursive=True) if role != "claim" else ():
            with suppress(psutil.Error):
                victims += [child] if role == "job" or ROLES[role] in child.cmdline() else []
        for victim in victims:
            with suppress(psutil.Error):
                victim.kill()
        return bool(victims)
    return False


def _note_hit(study, hit):
    """Note the claim that a kill may have cost its result, and say what was going on."""
    claims = (path.parent for path in study.out.glob("claims/*/claim.json"))
    latest = max(claims, key=lambda path: (path / "claim.json").stat().st_mtime_ns, default=None)
    if latest is None or int(latest.name) in hit:
        return "the checks and choices between runs"
    # A supervisor that has just been found dead may have left a result, of a run that is lost.
    result = _json(latest / "run-1/result.json")
    if result.get("reason") in ("probed", "completed", "gpu_memory"):
        return "the checks and choices between runs"
    hit.add(int(latest.name))
    is_probing = _json(latest / "run-1/launch.json").get("purpose") == "probe"
    return "probing" if is_probing else "another run"


def _json(path):
    with suppress(OSError):
        return json.loads(path.read_bytes())
    return {}


def _stored_results(study):
    found = {int(path.parts[-3]): _json(path) for path in study.out.glob("claims/*/*/result.json")}
    return {index: (each["state"], each["peak_mib"]) for index, each in found.items()}


def _count_results(study, job, finished, hit, counts):
    audit = audit_campaign(study.out)
    answer, slots = audit.answer, audit.slots
    counts.update(["searches", *["  with an answer"] * bool(answer.configuration_id)])
    counts["probes"] += len(answer.probes)
    counts["audit problems"] += len(audit.problems)
    counts["double runs"] += double_runs(study, audit)
    counts["saves left behind"] += len(list(study.out.glob("work/*/save")))
    counts["finished results lost"] += sum(
        (slots[index].state, slots[index].peak_mib) != result for index, result in finished.items()
    )
    # Each probe that the trainer had recorded is in the answer, and the next choice knew of it.
    kept = Counter(probe["claim"] for probe in answer.probes)
    told = Counter(kept)
    for choice, after in zip(answer.choices, answer.choices[1:], strict=False):
        log = after["previous"]["probes"]
        told[choice["claim"]] = len(log["results"]) if log else 0
    counts["probes lost"] += (probes_done(study.protocol) - (kept & told)).total()
    truths = {
        name: true_outcome(job, row.settings()) for name, row in audit.plan.configurations.items()
    }
    is_wrong = answer.configuration_id and truths[answer.configuration_id][0] != "within_margin"
    counts["wrong answers of searches"] += bool(is_wrong)
    counts["searches left unfinished"] += not answer.finished
    if is_wrong or not answer.finished:
        print(answer.wanted, (study.folder / "claims.log").read_text(), file=sys.stderr)
    counts["no answer although spares were left"] += (
        not answer.configuration_id and len(hit) <= SPARES
    )
    lost = {run["claim"] for run in answer.unresolved_runs}
    counts["unresolved in a claim that no kill hit"] += len(lost - hit)
    for slot in (slot for slot in slots if slot.purpose):
        counts["slots"] += 1
        if slot.claim in lost:
            counts[f"  unresolved, {slot.reason}"] += 1
        elif slot.purpose == "probe":
            counts["  probed"] += 1
        else:
            counts["  labelled"] += 1
            counts["wrong labels or peaks"] += (slot.state, slot.peak_mib) != truths[
                slot.configuration_id
            ]
