import csv
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvram.estimate.calibration.measurements import DATA
from rlvram.protocols.vocabulary import Label
from rlvram.results.run.outcome import RunFacts, configuration_label, run_outcome

CLEAN = RunFacts(peak_mib=30000, limit_mib=38912)
FAILED = {"exit_code": 1, "missing_steps": 1}
OOM = {**FAILED, "diagnosis": "gpu_memory"}
HOST = {"on_gpus": False, "enforced_capacity_mib": 40000}


@pytest.mark.parametrize(
    ("facts", "state", "reason"),
    [
        ({}, "within_margin", "completed"),
        ({"peak_mib": 38912}, "within_margin", "completed"),
        ({"peak_mib": 38912.5}, "above_margin", "completed"),
        ({"required_steps": 0}, "within_margin", "completed"),
        ({"disk_failed": True}, "within_margin", "completed"),
        ({"host_memory_kill": True}, "within_margin", "completed"),
        ({"missing_steps": 1}, "unresolved", "no_step_evidence"),
        ({"missing_steps": 1, "disk_failed": True}, "unresolved", "disk"),
        ({"failed_rollouts": True}, "unresolved", "failed_rollouts"),
        ({"valid_trace": False}, "unresolved", "invalid_trace"),
        ({"peak_mib": None}, "unresolved", "invalid_trace"),
        ({"contaminated": True}, "unresolved", "contaminated"),
        ({"cleaned_up": False}, "unresolved", "cleanup_failed"),
        ({"exit_code": -11}, "unresolved", "unclean_exit"),
        ({"exit_code": 1, "diagnosis": "gpu_memory"}, "unresolved", "unclean_exit"),
        (OOM, "memory_failure", "gpu_memory"),
        ({**OOM, "missing_steps": 0, "proof_cut_off": True}, "memory_failure", "gpu_memory"),
        ({"proof_cut_off": True}, "unresolved", "unclean_exit"),
        ({"proof_cut_off": True, "exit_code": -9}, "unresolved", "unknown"),
        ({"proof_cut_off": True, "signalled": True}, "unresolved", "interrupted"),
        ({**OOM, "required_steps": 0, "missing_steps": 0}, "memory_failure", "gpu_memory"),
        ({**OOM, "ended_by": "hang", "exit_code": -9}, "memory_failure", "gpu_memory"),
        ({**OOM, "exit_code": -9}, "unresolved", "unknown"),
        ({**OOM, "valid_trace": False}, "memory_failure", "gpu_memory"),
        ({**OOM, "valid_trace": False, "damaged_trace": True}, "unresolved", "invalid_trace"),
        ({**OOM, "valid_trace": False, "disk_failed": True}, "unresolved", "disk"),
        ({"valid_trace": False, "peak_mib": 38913}, "above_margin", "completed"),
        ({"used_its_gpus": False}, "unresolved", "gpu_unused"),
        ({"used_its_gpus": False, "used_other_gpus": True}, "unresolved", "wrong_gpu"),
        ({**OOM, "used_its_gpus": False}, "memory_failure", "gpu_memory"),
        ({**OOM, "used_other_gpus": True}, "unresolved", "wrong_gpu"),
        ({"pins_held": False}, "unresolved", "pin_changed"),
        ({**OOM, "pins_held": False}, "unresolved", "pin_changed"),
        ({**OOM, "exit_code": 0}, "memory_failure", "gpu_memory"),
        ({"diagnosis": "gpu_memory"}, "unresolved", "unclean_exit"),
        ({"required_steps": 0, "diagnosis": "disk"}, "unresolved", "disk"),
        ({"signalled": True}, "within_margin", "completed"),
        ({"signalled": True, "missing_steps": 1}, "unresolved", "interrupted"),
        ({**OOM, "contaminated": True}, "unresolved", "contaminated"),
        ({**OOM, "host_memory_kill": True}, "unresolved", "host_memory"),
        ({**OOM, "ended_by": "timeout"}, "unresolved", "timeout"),
        ({**OOM, "ended_by": "interrupt"}, "unresolved", "interrupted"),
        ({**OOM, **HOST}, "unresolved", "gpu_memory"),
        ({**FAILED, "diagnosis": "host_memory"}, "unresolved", "host_memory"),
        ({**FAILED, "diagnosis": "communication"}, "unresolved", "communication"),
        (FAILED, "unresolved", "unknown"),
        ({"ended_by": "interrupt"}, "unresolved", "interrupted"),
        ({"ended_by": "start_failure", "exit_code": 127}, "unresolved", "configuration"),
        ({"ended_by": "start_failure", "exit_code": None}, "unresolved", "invalid_trace"),
        ({**HOST, "ended_by": "capacity", "peak_mib": 40001}, "memory_failure", "over_capacity"),
        ({**HOST, "peak_mib": 40001}, "memory_failure", "over_capacity"),
        ({**HOST, "ended_by": "capacity"}, "unresolved", "invalid_trace"),
        ({**HOST, **FAILED, "diagnosis": "host_memory"}, "unresolved", "host_memory"),
    ],
)
def test_a_run(facts, state, reason):
    assert run_outcome(replace(CLEAN, **facts)) == (state, reason)


def usually(value, other):
    return st.sampled_from([value, value, value, other])


ANY_GPU_RUN = st.builds(
    RunFacts,
    peak_mib=st.sampled_from([None, 1, 38912, 38913, 40960]),
    limit_mib=st.just(38912),
    ended_by=st.sampled_from(["exit"] * 5 + ["timeout", "hang", "interrupt", "start_failure"]),
    exit_code=st.sampled_from([0, 0, 1, 1, -9, -15, 137, None]),
    missing_steps=st.integers(0, 1),
    failed_rollouts=usually(False, True),
    valid_trace=usually(True, False),
    used_its_gpus=usually(True, False),
    used_other_gpus=usually(False, True),
    pins_held=usually(True, False),
    contaminated=usually(False, True),
    cleaned_up=usually(True, False),
    disk_failed=usually(False, True),
    host_memory_kill=usually(False, True),
    diagnosis=st.sampled_from(["none", "none", "unknown", "gpu_memory", "host_memory"]),
)


@settings(max_examples=1500)
@given(ANY_GPU_RUN)
def test_a_label_is_given_only_on_whole_evidence(run):
    state, _ = run_outcome(run)
    ours = not run.contaminated and not run.used_other_gpus and run.pins_held
    measured = ours and run.cleaned_up and bool(run.peak_mib)
    too_high = measured and run.peak_mib > run.limit_mib and not run.disk_failed
    clean = (run.ended_by, run.exit_code, run.missing_steps) == ("exit", 0, 0)
    clean &= run.diagnosis == "none" and not run.failed_rollouts
    completed = measured and clean and run.used_its_gpus and (run.valid_trace or too_high)
    assert (state in ("within_margin", "above_margin")) == completed
    if completed:
        assert (state == "within_margin") == (run.peak_mib <= run.limit_mib)
    if state == "memory_failure":
        assert measured
        assert (run.diagnosis, run.host_memory_kill) == ("gpu_memory", False)
        assert run.ended_by in ("hang", "exit")
        assert run.missing_steps


@given(st.lists(st.sampled_from(tuple(Label)), min_size=1), st.sampled_from(tuple(Label)))
def test_one_more_seed_never_improves_a_label(states, another):
    label = configuration_label(states)
    assert label in states
    assert tuple(Label).index(configuration_label([another, *states])) == max(
        tuple(Label).index(label), tuple(Label).index(another)
    )


def test_no_seed_gives_no_label():
    assert configuration_label([]) == "unresolved"


def test_the_published_attempts_give_the_published_labels():
    states = defaultdict(list)
    with (DATA / "decision_attempts.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if row["role"] == "evaluation":
                failure = OOM if row["state"] == "memory_failure" else {}
                run = replace(CLEAN, peak_mib=float(row["peak_mib"] or 1), **failure)
                states[row["candidate_id"]].append(run_outcome(run)[0])
    assert {len(each) for each in states.values()} == {3}
    labels = Counter(map(configuration_label, states.values()))
    assert labels == {"within_margin": 6, "above_margin": 2, "memory_failure": 4}
