"""How a start-up that probes, and the stages after a run's steps, are judged."""

import json
from dataclasses import replace

import pytest
from support.composed import Script, compose_campaign
from support.fake_gpu import OUT_OF_MEMORY

from rlvram.launch.supervisor.secret_removal import remove_secrets
from rlvram.protocols.probing.records import Job, Probe, ProbeResult
from rlvram.results.run.events import Step
from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.growth import run_growth
from rlvram.results.run.probes import read_probe_log
from rlvram.results.run.result import run_result
from rlvram.results.run.speed import stage_seconds, step_speeds
from rlvram.results.run.time_needed import time_needed
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.records import LOG, PROBES, PROOF, SCRIPT_ORDERS

RUN = "claims/00000/run-1"
OOM_LOG = f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n{OUT_OF_MEMORY}\n'
PLANNED = {"event": "planned", "worst_case": ["actor_update", "weight_sync"], "not_covered": ["x"]}
ENDED = {"event": "ended"}
JOB = dict.fromkeys(Job.__annotations__, 1)
PROBE = dict.fromkeys(Probe.__annotations__, 2)
MEASURED = dict.fromkeys(ProbeResult.__annotations__, 3)
PROBED = [{"event": "job", **JOB}, {"event": "started", **PROBE}, {"event": "done", **MEASURED}]


def done(stage, peak_mib=None):
    return {"event": "done", "stage": stage, "peak_mib": peak_mib}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def evidence(tmp_path):
    """A run whose one step peaked at 20,000 MiB, with a limit of 38,912."""
    store = open_campaign(compose_campaign(tmp_path, lambda *_: Script(), taken=1)).store
    return read_evidence(store, RUN)


def failing(evidence, log, exit_code=1):
    (evidence.folder / LOG).write_text(log)
    ended = {"exit_code": exit_code, "last_fatal_seconds": evidence.ended["end_seconds"]}
    return replace(evidence, ended=evidence.ended | ended)


def outcome(result):
    return result["state"], result["reason"]


def test_a_run_that_passed_every_stage_covers_the_worst_case(evidence):
    assert run_result(evidence)["coverage"] is None
    stages = ["actor_update", "checkpoint", "weight_sync"]
    write_lines(evidence.folder / PROOF, [PLANNED, *map(done, stages), ENDED])
    result = run_result(evidence)
    assert (outcome(result), result["peak_mib"]) == (("within_margin", "completed"), 20000)
    assert result["coverage"] == {"worst_case": True, "stages": stages, "not_covered": ["x"]}
    assert result["failed_stage"] is None


def test_a_peak_that_fell_between_two_samples_counts(evidence):
    lines = [PLANNED, done("actor_update", 39000), done("weight_sync", 100), ENDED]
    write_lines(evidence.folder / PROOF, lines)
    result = run_result(evidence)
    assert (outcome(result), result["peak_mib"]) == (("above_margin", "completed"), 39000)
    assert (result["stages"]["actor_update"], result["stages"]["weight_sync"]) == (39000, 18000)


def test_a_peak_after_the_last_step_is_no_growth_of_the_steps(evidence):
    evidence.events.steps[1].seconds = 0.65  # so the actor's update comes after it
    evidence.launch["rule"]["limit_mib"] = 11000
    evidence.trace.used_mib[evidence.trace.seconds < 0.65] = 5000
    assert run_growth(evidence).limit.passed
    write_lines(evidence.folder / PROOF, [PLANNED, ENDED])
    assert run_growth(evidence).limit is None


@pytest.mark.parametrize(
    ("lines", "log", "exit_code", "expected"),
    [
        ([PLANNED], OOM_LOG, 1, ("memory_failure", "gpu_memory")),
        ([PLANNED, done("actor_update")], "", -9, ("unresolved", "unknown")),
        ([PLANNED, done("actor_update")], "", 0, ("unresolved", "unclean_exit")),
        ([PLANNED, ENDED], OOM_LOG, 1, ("unresolved", "unclean_exit")),
    ],
)
def test_a_run_is_not_over_until_its_proof_is(evidence, lines, log, exit_code, expected):
    write_lines(evidence.folder / PROOF, lines)
    result = run_result(failing(evidence, log, exit_code))
    assert (outcome(result), result["coverage"]["worst_case"]) == (expected, False)
    assert (result["failed_stage"], result["step_speeds"]) == ("weight_sync", None)


def test_a_proof_that_ran_out_of_time_is_not_said_to_hang_at_its_exit(evidence):
    write_lines(evidence.folder / PROOF, [PLANNED])
    assert time_needed(evidence).progress.endswith("1 of 1 step, but not the stages after them")


def test_an_engine_that_ran_out_of_memory_in_validation_fails_the_proof(evidence):
    write_lines(evidence.folder / PROOF, [PLANNED, done("validation"), ENDED])
    evidence.events.stage_changes.append((1.2, "validation"))
    assert outcome(run_result(failing(evidence, OOM_LOG, 0))) == ("memory_failure", "gpu_memory")


def test_a_worst_case_that_could_not_run_leaves_the_label_to_the_steps(evidence):
    skipped = {"event": "skipped", "stage": "actor_update", "reason": "why"}
    write_lines(evidence.folder / PROOF, [PLANNED, skipped, done("weight_sync"), ENDED])
    result = run_result(evidence)
    assert outcome(result) == ("within_margin", "completed")
    assert (result["coverage"]["worst_case"], result["coverage"]["not_covered"][0]) == (
        False,
        "why",
    )


def test_a_proof_that_was_ordered_and_never_began_says_so(evidence):
    evidence.launch["variables"][SCRIPT_ORDERS] = '{"proof": {}}'
    coverage = run_result(evidence)["coverage"]
    assert (coverage["worst_case"], coverage["stages"]) == (False, [])
    assert "was not run" in coverage["not_covered"][0]


@pytest.mark.parametrize("limit_mib", [38912, 100])
def test_a_start_up_that_probes_needs_no_steps_and_gets_no_label(evidence, limit_mib):
    evidence.events.steps.clear()
    evidence.launch["purpose"], evidence.launch["rule"]["limit_mib"] = "probe", limit_mib
    result = run_result(evidence)
    assert outcome(result) == ("unresolved", "probed")
    assert (result["peak_mib"], result["partial_peak_mib"]) == (None, 20000)
    assert outcome(run_result(failing(evidence, OOM_LOG))) == ("unresolved", "gpu_memory")
    evidence.launch["rule"]["enforced_capacity_mib"] = 19000
    assert outcome(run_result(evidence)) == ("unresolved", "over_capacity")


def test_a_log_that_was_cut_off_keeps_its_probes(tmp_path):
    empty = {"job": None, "results": [], "unfinished": None, "ended": False, "unavailable": ""}
    assert read_probe_log(tmp_path) == empty
    write_lines(tmp_path / PROBES, [*PROBED, PROBED[1], ENDED | {"time": 1}])
    whole = (tmp_path / PROBES).read_text()
    expected = empty | {"job": JOB, "results": [MEASURED], "unfinished": PROBE}
    assert read_probe_log(tmp_path) == expected | {"ended": True}
    (tmp_path / PROBES).write_text(whole[:-5])
    assert read_probe_log(tmp_path) == expected
    write_lines(tmp_path / PROBES, [{"event": "unavailable", "reason": "old"}])
    assert read_probe_log(tmp_path) == empty | {"unavailable": "old"}


@pytest.mark.parametrize("broken", [{"event": "done"}, PROBED[2] | {"peak_mib": float("nan")}])
def test_nothing_after_a_broken_record_is_read(tmp_path, broken):
    write_lines(tmp_path / PROBES, [*PROBED, PROBED[1], broken, *PROBED[1:], ENDED])
    log = read_probe_log(tmp_path)
    assert (log["results"], log["ended"]) == ([MEASURED], False)


def test_a_quoted_error_loses_its_secrets_and_no_figure(tmp_path):
    line = {"event": "done", "context_tokens": 1310720, "detail": "API_KEY=sk9Zq81LmX0a7Tb4 fails"}
    for name in PROBES, PROOF:
        write_lines(tmp_path / name, [line])
    remove_secrets(tmp_path)
    for name in PROBES, PROOF:
        assert json.loads((tmp_path / name).read_text()) == line | {"detail": "API_KEY=*** fails"}


@pytest.mark.parametrize(
    "more",
    [
        {"step": 10},
        {"step": 30, "save_checkpoint": 20},
        {"step": 10, "testing": 50},  # from verl 0.6, outside the step
        {"step": 80, "save_checkpoint": 20, "testing": 50},
    ],
)
def test_neither_a_save_nor_a_validation_counts_in_a_speed(more):
    def step(**times):
        timed = {f"timing_s/{name}": seconds for name, seconds in times.items()}
        return Step(metrics=timed | {"perf/total_num_tokens": 1000})

    steps = {1: step(step=99, gen=90), 2: step(step=20, gen=16, update_actor=3)}
    steps[3] = step(gen=6, update_actor=3, **more)
    assert step_speeds(steps) == [50, 100]
    assert stage_seconds(steps) == {"rollout": 11, "actor_update": 3, "step": 15}
