"""The overrides that `diagnose` gives after a crash. Every log here is simulated."""

import gzip
import json
import os
import shlex
import socket
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.crashes import (
    BUDGET,
    LOGPROB,
    MICRO,
    REFERENCE,
    SETTINGS,
    SHARE,
    A,
    card_of,
    case_of,
    error_of,
    nested,
    resumed,
    scores,
    start_of,
    steps_of,
)
from support.verl import OLD_VERSIONS, VERSIONS, compose_config

from rlvram.cli.diagnose import diagnose_command
from rlvram.cli.fit import fit_command
from rlvram.cli.main import rlvram
from rlvram.estimate.advice import crash, resume
from rlvram.estimate.advice.crash import Place
from rlvram.estimate.objections import objections
from rlvram.estimate.observations import calibrated_estimator
from rlvram.frameworks.verl.release_keys import keys_of
from rlvram.results.logs import rereading

LOGS = Path(__file__).parents[1] / "data" / "logs"
GROWING = steps_of([600 + 9 * step for step in range(1, 140)])
V1 = {"trainer.use_v1": True}
DYNAMIC = {f"{A}.actor.use_dynamic_bsz": True, BUDGET: 24000}
PPO = {"algorithm.adv_estimator": "gae", "critic.model.path": "/models/not-here"}
FUSED = f"{A}.model.use_fused_kernels"
with_and_without_model = pytest.mark.parametrize("model", ["1.5B", None])


def log_of(place=Place.ACTOR_UPDATE, settings=V1, model="1.5B", steps=GROWING, **error):
    config = nested({k: v for k, v in (SETTINGS | settings).items() if v is not None})
    start = start_of(config, model) + card_of(error.get("total", 39.52))
    return start + steps + error_of(place, **error)


def values_of(found):
    pairs = (each.lstrip("+").split("=") for each in found.overrides)
    return {key: json.loads(text.lower()) for key, text in pairs if text != "safetensors"}


def diagnosed(*arguments, log=None):
    result = CliRunner().invoke(rlvram, ["diagnose", *map(str, arguments)], input=log)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_crash_at_step_140_gets_overrides_that_fit_at_the_caps(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    (tmp_path / "log").write_text(log := log_of())
    found = json.loads(diagnosed(tmp_path / "log", "--json"))
    assert (found["stage"], found["overrides_cover"]) == ("actor_update", "every_stage")
    assert "609 tokens at step 1 and 1,851 at step 139" in found["notes"][0]
    assert shlex.join(found["overrides"]) in diagnosed(tmp_path / "log")

    def at_caps(overrides):
        case = case_of(log, "A100 40GB", overrides)
        case = case.with_columns(mean_prompt_tokens=512, mean_response_tokens=2048)
        return calibrated_estimator().predict(case).predicted_state

    assert (at_caps([]), at_caps(found["overrides"])) == ("memory_failure", "within_margin")


def test_a_pipe_and_a_packed_file_give_the_same_answer(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(log_of().encode()))
    piped = diagnosed("-", "--json", log=log_of())
    assert piped == diagnosed(tmp_path / "log.gz", "--json")
    assert json.loads(piped)["overrides"]
    reading, writing = os.pipe()  # as from the shell's <(...)
    os.write(writing, log_of().encode())
    os.close(writing)
    assert diagnosed(f"/dev/fd/{reading}", "--json") == piped
    os.close(reading)


def test_the_proof_is_a_fit_command_that_passes_the_overrides_to_the_script():
    found = resumed(log_of())
    program, command, *words = shlex.split(found.proof_command)
    assert (program, command) == ("rlvram", "fit")
    options = fit_command.make_context("fit", words).params
    assert (str(options["script"]), list(options["arguments"])) == ("YOUR_SCRIPT", found.overrides)


def test_before_0_8_the_proof_watches_the_real_job():
    found = resumed(log_of(settings={f"{A}.rollout.load_format": "dummy_dtensor"}))
    _, command, *words = shlex.split(found.proof_command)
    assert command == "measure"
    options = rlvram.get_command(None, command).make_context(command, words).params
    assert list(options["argv"]) == ["bash", "YOUR_SCRIPT", *found.overrides]


def test_the_crash_overrules_a_model_that_expected_it_to_fit():
    found = resumed(log_of(settings=V1 | {MICRO: 8}, total=79.11))
    assert values_of(found)[MICRO] <= 4
    assert any("but the crash shows" in note for note in found.notes)


def test_where_the_model_explains_little_the_lengths_decide():
    found = resumed(log_of(settings=V1 | {MICRO: 2, LOGPROB: 2, REFERENCE: 2}, total=79.11))
    assert values_of(found) == {MICRO: 1, LOGPROB: 1, REFERENCE: 1}
    assert "does not explain this run" in found.notes[-1]


def test_the_steps_that_passed_overrule_a_model_that_expected_them_to_fail():
    settings = V1 | {
        SHARE: 0.85,
        "trainer.n_gpus_per_node": 2,
    }  # the model says that it cannot start
    log = log_of(settings=settings)
    stages = calibrated_estimator().predict(case_of(log, "A100 40GB")).stages
    assert stages["weight_sync"] > 40960
    assert set(values_of(resumed(log))) <= {MICRO, LOGPROB, REFERENCE}


def test_a_larger_lack_gets_a_leaner_answer():
    small, large = (resumed(log_of(total=79.11, asked=gib, free=1)) for gib in (2, 30))
    assert values_of(large)[MICRO] < values_of(small)[MICRO] < SETTINGS[MICRO]


@with_and_without_model
@pytest.mark.parametrize(
    ("place", "settings", "key", "failed"),
    [
        (Place.ACTOR_UPDATE, V1, MICRO, 16),
        (Place.ACTOR_UPDATE, V1 | DYNAMIC, BUDGET, 24000),
        (Place.ACTOR_LOGPROB, V1, LOGPROB, 8),
        (Place.REFERENCE_LOGPROB, V1, REFERENCE, 8),
        (Place.REFERENCE_LOGPROB, V1 | {f"{A}.model.lora_rank": 32}, REFERENCE, 8),
        (Place.REFERENCE_LOGPROB, V1 | DYNAMIC, f"{A}.ref.log_prob_max_token_len_per_gpu", 24000),
        (
            Place.ACTOR_LOGPROB,
            DYNAMIC | {f"{A}.rollout.log_prob_use_dynamic_bsz": False},
            LOGPROB,
            8,
        ),
        (Place.CRITIC_UPDATE, V1 | PPO, "critic.ppo_infer_max_token_len_per_gpu", 32768),
        (Place.CRITIC_VALUES, V1 | PPO, "critic.ppo_infer_max_token_len_per_gpu", 32768),
        (Place.WAKE, V1, SHARE, 0.5),
        (Place.ROLLOUT, V1, SHARE, 0.5),
    ],
)
def test_each_stage_lowers_its_own_setting(place, settings, key, failed, model):
    log = log_of(place, settings, model, total=79.11, asked=1, free=0.8)
    assert values_of(resumed(log))[key] < failed


@with_and_without_model
def test_refusals_at_the_start_move_the_share_by_what_was_lacking(model):
    not_free = log_of(Place.FREE_CHECK, V1 | {SHARE: 0.7}, model, "", asked=27.66, free=23)
    assert values_of(found := resumed(not_free))[SHARE] <= 23 / 39.52 - 0.05
    assert found.overrides_cover == ("every_stage" if model else "failed_stage")
    lengths = {f"{A}.rollout.max_model_len": 2560, SHARE: 0.15}
    no_cache = log_of(Place.CACHE, V1 | lengths, model, "", asked=2.1, free=0.1)
    assert values_of(resumed(no_cache))[SHARE] >= 0.15 + 2 / 39.52


def test_an_optimizer_that_does_not_fit_is_not_helped_by_smaller_batches():
    found = resumed(log_of(Place.ACTOR_STATE, model="7B", steps=""))
    assert found.overrides is None
    assert found.proof_command is None
    assert "No overrides" in found.notes[0]
    assert "More GPUs should hold: trainer.n_gpus_per_node=8" in found.notes[1]


def test_if_one_sequence_is_too_much_a_lower_cap_is_offered_apart():
    settings = {MICRO: 1, LOGPROB: 1, REFERENCE: 1, "data.max_response_length": 30000}
    settings |= {f"{A}.model.use_remove_padding": False, "trainer.n_gpus_per_node": 8}
    found = resumed(log_of(settings=settings, steps=steps_of([9000, 9500, 9900])))
    assert found.overrides is None
    assert any("changes the training: data.max_response_length=" in n for n in found.notes)


def test_without_the_model_each_pass_gets_no_more_tokens_than_it_held():
    found = resumed(log_of(model=None))
    # Sequences of 120 + 1,851 tokens passed, and those at the caps have 2,560.
    assert values_of(found) == {MICRO: 8, LOGPROB: 4, REFERENCE: 4}
    assert found.overrides_cover == "every_stage"


def test_without_the_model_short_steps_show_nothing_unless_a_response_met_the_cap():
    def found(longest):
        steps = steps_of([200, 210, 220], longest=longest)
        return resumed(log_of(settings=V1 | {MICRO: 4}, model=None, steps=steps))

    assert found(900).overrides is None
    assert "can take 1,360 tokens at once" in " ".join(found(900).notes)
    assert values_of(found(2048))[MICRO] == 1


@with_and_without_model
def test_sizes_are_ones_that_verl_accepts(model):
    odd = V1 | {MICRO: 14, f"{A}.actor.ppo_mini_batch_size": 14, "data.train_batch_size": 112}
    assert 14 % values_of(resumed(log_of(settings=odd, model=model)))[MICRO] == 0
    steps = steps_of([1800, 1820, 1840], longest=2048)
    tight = log_of(settings=V1 | DYNAMIC | {BUDGET: 3200}, model=model, steps=steps, total=79.11)
    assert values_of(resumed(tight))[BUDGET] == 512 + 2048


@with_and_without_model
def test_overrides_use_the_key_that_wins(model):
    argument = f"{A}.rollout.engine_kwargs.vllm.gpu_memory_utilization"
    found = values_of(resumed(log_of(Place.WAKE, V1 | {argument: 0.7}, model, total=79.11)))
    assert found[argument] < 0.7
    assert SHARE not in found
    for_all = MICRO.removesuffix("_per_gpu")
    found = values_of(resumed(log_of(settings={MICRO: None, for_all: 64}, model=model)))
    assert found[for_all] in (4, 8, 16, 32)
    assert MICRO not in found


def test_a_split_that_changes_the_loss_is_the_last_resort():
    picks_tokens = V1 | {f"{A}.actor.policy_loss.loss_mode": "clip_cov"}
    found = resumed(log_of(settings=picks_tokens))
    assert values_of(found)[FUSED]
    assert MICRO not in values_of(found)
    assert "The split is left alone" in found.notes[-1]
    found = resumed(log_of(settings={}))  # its release may lack fused kernels
    assert set(values_of(found)) <= {MICRO, LOGPROB, REFERENCE}
    assert any("may change its loss" in note for note in found.notes)
    assert not any("loss" in note for note in resumed(log_of()).notes)


def test_other_processes_are_taken_to_stay():
    def found(others):
        return resumed(log_of(total=79.11, steps="", asked=1, free=0.5, others=others))

    assert SHARE not in values_of(found(0))
    crowded = found(45)
    assert values_of(crowded)[SHARE] < 1 - 45 / 79.11


def test_megatron_gets_a_number_from_its_lengths():
    found = resumed(log_of(settings=V1 | {f"{A}.actor.strategy": "megatron"}))
    assert values_of(found)[MICRO] == 8
    assert "Megatron" in found.notes[-1]


def test_a_prompt_length_of_0_counts_as_unknown():
    assert values_of(resumed(log_of(steps=steps_of([1700, 1800], prompt=0))))[MICRO] < 16


def test_a_long_log_is_read_at_its_last_runs_start_and_end(monkeypatch):
    monkeypatch.setattr(crash, "_START_BYTES", 4000)
    monkeypatch.setattr(crash, "_END_BYTES", 2000)
    log = (log_of(settings={MICRO: 32}) + log_of()).encode()
    for size in (7, 500, len(log)):
        run = crash.read_crashed_run(log[at : at + size] for at in range(0, len(log), size))
        assert run.config[A]["actor"]["ppo_micro_batch_size_per_gpu"] == 16
        assert run.models
        assert (run.steps[0].number, run.steps[-1].number) == (1, 139)
        assert all(step.responses.mean_tokens == 600 + 9 * step.number for step in run.steps)
        assert (len(run.steps) < 70) == (size < len(log))


def test_hydras_report_of_the_overrides_is_enough():
    arguments = [f"{key}={value}" for key, value in SETTINGS.items()]
    log = f"{GROWING}Error executing job with overrides: {arguments}\n"
    assert values_of(resumed(log + error_of(Place.ACTOR_UPDATE)))[MICRO] == 8


@pytest.mark.parametrize(
    ("log", "missing"),
    [
        (error_of(Place.ACTOR_UPDATE), "no printed config"),
        (error_of(Place.FREE_CHECK, asked=30, free=20), "must be below 0.51"),
        (log_of(model=None, steps=""), "No finished step shows its lengths"),
        (log_of(Place.REWARD), "traceback does not show"),
        (log_of(Place.CRITIC_UPDATE), "do not account for the critic's update"),
        (log_of(settings={"data.max_response_length": "abc"}), "max_response_length"),
    ],
    ids=range(6),
)
def test_a_log_with_too_little_says_what_is_missing(log, missing):
    found = resumed(log)
    assert found.overrides is None
    assert missing in " ".join(found.notes)


def test_the_diagnosis_stands_if_the_overrides_cannot_be_worked_out(monkeypatch):
    whole = json.loads(diagnosed("-", "--json", log=log_of()))
    monkeypatch.setattr(rereading, "_IN_MEMORY_BYTES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "/nonexistent/folder")
        no_disk = json.loads(diagnosed("-", "--json", log=log_of()))
    monkeypatch.setattr(resume, "resume_after", lambda *_: 1 / 0)
    broken = json.loads(diagnosed("-", "--json", log=log_of()))
    assert "could not be kept" in no_disk["notes"][0]
    assert "ZeroDivisionError" in broken["notes"][0]
    for found in (no_disk, broken):
        assert found["overrides"] is None
        assert all(found[key] == whole[key] for key in ("kind", "stage", "code", "advice"))


def test_no_stored_log_breaks_it():
    for log in LOGS.rglob("*.log"):
        found = json.loads(CliRunner().invoke(diagnose_command, [str(log), "--json"]).stdout)
        assert bool(found["notes"]) == (found["kind"] == "gpu_memory"), log
        assert "could not be worked out" not in " ".join(found["notes"]), log


def _launch_of(version):
    """A PPO launch in that release's own keys, and the config that it prints."""
    from omegaconf import OmegaConf

    settings = SETTINGS | PPO | {"critic.ppo_micro_batch_size_per_gpu": 16}
    if version == "0.1":  # its micro batches count the prompts of all GPUs
        settings = {key.removesuffix("_per_gpu"): value for key, value in settings.items()}
    known = [key for key in settings if key in keys_of(version)]
    arguments = [f"{key}={settings[key]}" for key in known]
    return arguments, OmegaConf.to_container(compose_config(version, arguments), resolve=True)


@pytest.mark.lengthy
@pytest.mark.parametrize("version", [*OLD_VERSIONS, *VERSIONS])
def test_every_release_accepts_the_overrides_for_its_own_config(version):
    arguments, config = _launch_of(version)
    given = []
    for model in ("1.5B", None):
        for place in (Place.ACTOR_UPDATE, Place.REFERENCE_LOGPROB, Place.CRITIC_UPDATE, Place.WAKE):
            start = start_of(config, model) + card_of(79.11)
            found = resumed(start + GROWING + error_of(place, 79.11, asked=1, free=0.8))
            assert found.overrides, (place, found.notes)
            given += found.overrides
            if model:
                before, after = (case_of(start, "H100 80GB", x) for x in ([], found.overrides))
                assert (before.row, before.stack.memory_key) != (after.row, after.stack.memory_key)
                assert len(objections(after)) <= len(objections(before))
    compose_config(version, [*arguments, *dict.fromkeys(given)])  # Hydra refuses an unknown key


@pytest.mark.lengthy
def test_overrides_hold_in_simulated_runs_that_differ_from_the_model():
    counts = scores(20)
    late = {key: count for key, count in counts.items() if key[1] == "after step 2"}
    assert not [key for key in late if key[2].endswith("failed")]
    assert late["with the model", "after step 2", "every_stage held"] >= 5
    assert ("with the model", "after step 2", "none") not in late
