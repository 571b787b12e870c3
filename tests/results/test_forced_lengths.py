"""A run with forced response lengths has a label only if its steps show those lengths."""

import json
from dataclasses import replace

import pytest
from support.composed import Script, compose_campaign

from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.result import run_result
from rlvram.results.store.campaign import open_campaign

CAP = 100
FORCED = {"force_response_length": True, "max_response_length": CAP}
IGNORE_EOS = "actor_rollout_ref.rollout.ignore_eos=True"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
FITS, NO_LABEL = ("within_margin", "completed"), ("unresolved", "wrong_settings")


def lengths(shortest, longest=CAP, **more):
    named = {"min": shortest, "max": longest, "mean": (shortest + longest) / 2, **more}
    return {f"response_length/{name}": value for name, value in named.items()}


def result_of(folder, steps, row=FORCED, launch=(), rollout=None, **script):
    """`steps` are each step's metrics, and `rollout` that section of a script's config."""
    files = {
        "config.json": [row],
        "metrics.jsonl": [{"step": n, "data": data} for n, data in enumerate(steps, 1)],
    }
    if rollout:
        config = {"actor_rollout_ref": {"rollout": rollout}}
        files["settings.jsonl"] = [{"settings": {}}, {"config": config}, {"event": "ended"}]
    does = Script(steps=2, step_events=False, files=files, **script)
    rows = [{"configuration_id": "only", "total_training_steps": 2}]
    campaign = compose_campaign(folder, lambda *_: does, configurations=rows)
    evidence = read_evidence(open_campaign(campaign).store, "claims/00000/run-1")
    return run_result(replace(evidence, launch=evidence.launch | dict(launch)))


def outcome_of(*arguments, **options):
    result = result_of(*arguments, **options)
    return result["state"], result["reason"]


def of_a_script(*overrides):
    return {"variables": {"RLVRAM_SCRIPT": json.dumps({"overrides": overrides})}}


@pytest.mark.parametrize(
    ("second_step", "outcome"),
    [
        (lengths(CAP), FITS),
        (lengths(CAP + 40, CAP + 90), FITS),  # where the cap is of each turn
        ({"response_length/mean": CAP}, FITS),
        (lengths(CAP - 1), NO_LABEL),
        (lengths(60, 60, clip_ratio=1), NO_LABEL),  # as verl 0.9 reports equal lengths
        ({"response_length/max": CAP}, NO_LABEL),
        ({}, NO_LABEL),
        (lengths(0) | {"response/aborted_ratio": 0.5}, ("unresolved", "failed_rollouts")),
    ],
)
def test_every_response_of_every_step_must_reach_the_cap(tmp_path, second_step, outcome):
    assert outcome_of(tmp_path, [lengths(CAP), second_step]) == outcome


def test_a_peak_above_the_margin_is_no_forced_peak_either(tmp_path):
    result = result_of(tmp_path, [lengths(37)] * 2, peak_mib=40000)
    assert (result["state"], result["peak_mib"]) == ("unresolved", None)
    assert "step 1 had one of 37 tokens, against a cap of 100" in result["detail"]


@pytest.mark.parametrize(
    ("steps", "state"),
    [([], "memory_failure"), ([lengths(CAP)], "memory_failure"), ([lengths(37)], "unresolved")],
)
def test_a_memory_failure_stands_unless_a_step_was_not_forced(tmp_path, steps, state):
    assert result_of(tmp_path, steps, exit_code=1, log=OUT_OF_MEMORY)["state"] == state


@pytest.mark.parametrize(
    ("launch", "outcome"),
    [
        ({"command": [IGNORE_EOS], "variables": {"VERL_FILE_LOGGER_PATH": "x"}}, NO_LABEL),
        (of_a_script(f"++{IGNORE_EOS}"), NO_LABEL),
        (of_a_script() | {"command": ["bash", "run.sh", IGNORE_EOS]}, FITS),
        ({"command": [IGNORE_EOS], "configuration_id": None}, FITS),  # under `measure`
    ],
)
def test_a_protocols_override_forces_too_but_the_users_own_job_does_not(tmp_path, launch, outcome):
    rollout = {"ignore_eos": True, "response_length": CAP}
    row = {"max_response_length": CAP}
    assert outcome_of(tmp_path, [lengths(37)] * 2, row, launch, rollout) == outcome


@pytest.mark.parametrize(
    ("context", "responses", "outcome"),
    [
        (None, (CAP, CAP), FITS),
        (None, (70, CAP), NO_LABEL),
        (120, (70, CAP), FITS),  # the longest prompt leaves 70 tokens
        (120, (69, CAP), NO_LABEL),
        (120, (70, 80), NO_LABEL),  # the shortest leaves room for the cap
    ],
)
def test_a_script_has_its_own_cap_and_context(tmp_path, context, responses, outcome):
    step = lengths(*responses) | {"prompt_length/min": 10, "prompt_length/max": 50}
    rollout = {"response_length": CAP, "max_model_len": context}
    row = {"force_response_length": True}
    assert outcome_of(tmp_path, [step] * 2, row, of_a_script(), rollout) == outcome


@pytest.mark.parametrize(
    "launch", [{"source": "simulated"}, {"variables": {"RLVRAM_NODE_RANK": "1"}}]
)
def test_a_rehearsal_and_the_other_nodes_need_report_no_lengths(tmp_path, launch):
    assert outcome_of(tmp_path, [{}, {}], launch=launch) == FITS
