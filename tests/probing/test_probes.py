"""Which probes the rule runs within a start-up, on a made-up trainer."""

import ast
import sys
from pathlib import Path

import pytest
from support.toy_probes import CAPACITY_MIB, LIMIT_MIB, START, Toy, results_of

from rlvram.protocols import probing
from rlvram.protocols.probing.advice import advise
from rlvram.protocols.probing.records import OK, REAL, WORST_CASE, Probe
from rlvram.protocols.probing.rule import next_probe
from rlvram.protocols.probing.stages import ACTOR_LOGPROB, ACTOR_UPDATE, SPLIT_COLUMNS
from rlvram.protocols.probing.startups import next_startup


def sizes(startups, column):
    return {r["settings"][column] for r in results_of(startups) if column in r["settings"]}


def test_the_folder_needs_only_itself_and_the_standard_library_of_python_3_9():
    for path in Path(probing.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 1 or node.module.split(".")[0] in sys.stdlib_module_names
            elif isinstance(node, ast.Import):
                assert {each.name for each in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.keyword):
                assert node.arg != "strict", path  # zip has it from 3.10


def test_on_a_cpu_one_start_up_runs_twelve_probes_in_half_the_time_of_starting():
    _, startups = Toy(noise=0.1).search(restarts={"vllm_gpu_memory_utilization": [0.5, 0.7]})
    results = results_of(startups)
    assert len(startups) == 1
    assert len(results) >= 12
    assert results[-1]["elapsed_seconds"] < 150


def test_the_stored_results_replay_to_the_same_probes():
    toy = Toy()
    log = toy.search()[1][0].log
    for count, result in enumerate(log["results"]):
        probe = next_probe(toy.orders[0], log["job"], log["results"][:count])
        assert probe == {key: result[key] for key in Probe.__annotations__}


@pytest.mark.parametrize("seconds", [110, 130, 170])
def test_probing_keeps_to_its_seconds(seconds):
    _, startups = Toy().search(seconds, on_gpus=True)
    assert 100 < results_of(startups)[-1]["elapsed_seconds"] <= seconds


@pytest.mark.parametrize("mib_per_token", [1, 7, 20])
@pytest.mark.parametrize("padded", [[], [ACTOR_LOGPROB, ACTOR_UPDATE]])
def test_the_climb_stays_inside_the_margin_and_times_only_what_fitted(mib_per_token, padded):
    toy = Toy(update_mib_per_token=mib_per_token, job={"padded_stages": padded})
    _, startups = toy.search(on_gpus=True)
    fitted = []
    for result in results_of(startups):
        assert result["outcome"] == OK
        assert (result["peak_mib"] or 0) <= LIMIT_MIB
        if result["batch"] == WORST_CASE and not result["response_tokens"]:
            fitted.append((result["stage"], result["settings"]))
        elif result["batch"] == REAL and result["stage"] in SPLIT_COLUMNS:
            assert (result["stage"], result["settings"]) in fitted
    largest = max(size for size in (1, 2, 4, 8, 16) if toy.fits({"actor_micro_batch": size}))
    assert max(settings.get("actor_micro_batch", 0) for _, settings in fitted) == largest


def test_a_first_peak_too_high_to_double_gets_its_slope_from_shorter_responses():
    toy = Toy(update_mib_per_token=14)  # twice what it adds to the resting memory would not fit
    _, startups = toy.search(on_gpus=True)
    assert any(result["response_tokens"] for result in results_of(startups))
    assert 2 in sizes(startups, "actor_micro_batch")


def test_probes_keep_to_verls_divisibility_and_equal_columns():
    divisible = {ACTOR_LOGPROB: 24, ACTOR_UPDATE: 12}
    job = {"divisible_sequences": divisible, "micro_batch_unit": 2}
    toy = Toy(update_mib_per_token=1, job=job)
    _, startups = toy.search(on_gpus=True, starts=[{}])
    assert sizes(startups, "actor_micro_batch") == {2, 4, 6, 12}
    for result in results_of(startups):
        settings = result["settings"]
        assert settings.get("use_dynamic_bsz") == settings.get("rollout_logprob_dynamic_bsz")
        if result["sequences"] and "actor_micro_batch" in settings:
            assert result["sequences"] % settings["actor_micro_batch"] == 0


def test_held_varied_and_unswitchable_columns_get_no_other_value():
    switchable = [name for name in Toy().own if "offload" not in name and "vllm" not in name]
    toy = Toy(job={"switchable": switchable})
    limits = {"held": ["actor_micro_batch"], "values": {"rollout_logprob_micro_batch": [4, 8]}}
    space, startups = toy.search(on_gpus=True, starts=[{}], **limits)
    assert sizes(startups, "actor_micro_batch") == {2}
    assert sizes(startups, "rollout_logprob_micro_batch") == {2, 4, 8}
    assert sizes(startups, "use_dynamic_bsz") == {False}  # that would void what is held
    assert not sizes(startups, "optimizer_offload")
    assert advise(space, startups).changes == {"rollout_logprob_micro_batch": 8}


def test_one_death_keeps_the_other_stages_from_the_same_peak():
    toy = Toy(update_mib_per_token=3, logprob_mib_per_token=1.7, room_mib=30_000)
    space, startups = toy.search()
    assert [each.log["ended"] for each in startups] == [False, True]
    assert advise(space, startups).changes


def test_a_restart_goes_on_after_a_death_and_tries_nothing_as_heavy():
    toy = Toy(update_mib_per_token=1, cliff_tokens=8 * 1024)
    space, startups = toy.search(on_gpus=True)
    first, second = startups
    assert [each.log["ended"] for each in startups] == [False, True]
    assert all(result["outcome"] == OK for result in second.log["results"])
    again = [r for r in second.log["results"] if r["batch"] == WORST_CASE]
    assert not any(
        r["stage"] == ACTOR_LOGPROB and r["settings"] == before["settings"]
        for r in again
        for before in first.log["results"]
    )
    advice = advise(space, startups)
    assert advice.changes
    assert toy.fits(advice.changes)
    assert advice.peak_mib < CAPACITY_MIB


@pytest.mark.parametrize("interrupted", [False, True])
def test_an_unfinished_probe_is_blamed_unless_the_run_was_interrupted(interrupted):
    toy = Toy()
    space, (whole,) = toy.search()
    results = whole.log["results"]
    count = next(n for n, r in enumerate(results) if r["settings"].get("actor_micro_batch") == 4)
    unfinished = {key: results[count][key] for key in Probe.__annotations__}
    log = whole.log | {"results": results[:count], "unfinished": unfinished, "ended": False}
    wanted = next_startup(space, [whole._replace(log=log, interrupted=interrupted)], 7200, 5)
    assert (4 in sizes([toy.start_up(*wanted)], "actor_micro_batch")) == interrupted


def test_long_steps_end_probing_early_enough_for_the_proof():
    toy = Toy()
    toy.search(on_gpus=True)
    ends = [
        results_of([toy.start_up(START, toy.orders[0] | more)])[-1]["elapsed_seconds"]
        for more in ({}, {"seconds_with_proof": 350})
    ]
    proof_seconds = 100 + 2.3 * toy.step_seconds({})["step"]
    assert ends[1] + 1.3 * proof_seconds < 350 < ends[0] + 1.3 * proof_seconds
