"""No advice changes a split of the batch that changes the loss, unless it says so."""

import ast
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from support.engines import A, search, values_of, words, write_launch
from support.verl import NEWEST, search_path, verl_folder

from rlvram.estimate.predict import predict
from rlvram.frameworks.verl.scripts.installed import installed_version
from rlvram.frameworks.verl.split_loss import POLICY_LOSS, explain, split_effect
from rlvram.orchestrator.authoring.suggestion import suggestion_with_plan
from rlvram.protocols.probing.stages import ACTOR_LOGPROB, ACTOR_UPDATE, CRITIC_UPDATE

MODE, SCALE = f"{A}.actor.loss_agg_mode", f"{A}.actor.loss_scale_factor"
NORMED = "seq-mean-token-sum-norm"
MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", NORMED)
GRPO = (
    "algorithm.adv_estimator=grpo A.rollout.name=vllm trainer.n_gpus_per_node=8 A.rollout.n=4 "
    "data.train_batch_size=1024 A.actor.ppo_mini_batch_size=256 data.max_response_length=1024 "
    "A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.log_prob_micro_batch_size_per_gpu=4"
)
DR_GRPO = f"{GRPO} {MODE}={NORMED}"
QWEN = "A.model.path=Qwen/Qwen2.5-3B-Instruct"


@pytest.mark.verl
@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.8.0", NEWEST])
def test_the_table_agrees_with_the_gradients_of_verls_own_losses(tmp_path, version):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("split_gradients.py")],
        env=os.environ | {"PYTHONPATH": search_path(tmp_path, version)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    cases = [json.loads(line[5:]) for line in done.stdout.splitlines() if line.startswith("case ")]
    assert len(cases) > 150
    wrong = []
    for stage, mode, scale, is_v1, policy, differs in cases:
        settings = {MODE: mode, SCALE: scale, "trainer.use_v1": is_v1, POLICY_LOSS: policy}
        if bool(split_effect(stage, settings, version)) != differs:
            wrong.append((stage, settings, differs))
    assert wrong == []


@pytest.mark.verl
@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4.1", "0.5.0", "0.6.1", "0.7.0", "0.7.1"])
def test_the_table_agrees_with_the_sums_of_older_releases(version):
    """Their workers pad each micro batch, and weigh its loss by its share of the sequences."""
    torch = pytest.importorskip("torch")
    source = ast.parse((verl_folder(version) / "verl/trainer/ppo/core_algos.py").read_text())
    [function] = [each for each in source.body if getattr(each, "name", "") == "agg_loss"]
    masked = types.SimpleNamespace(
        masked_sum=lambda values, mask: (values * mask).sum(),
        masked_mean=lambda values, mask: (values * mask).sum() / mask.sum(),
    )
    names = {"torch": torch, "verl_F": masked}
    exec(f"from __future__ import annotations\n{ast.unparse(function)}", names)
    losses = torch.arange(32.0).view(4, 8)
    mask = (torch.arange(8) < torch.tensor([[1], [8], [3], [5]])).float()
    for mode in MODES:
        whole = names["agg_loss"](losses, mask, mode)
        split = sum(names["agg_loss"](losses[[n]], mask[[n]], mode) / 4 for n in range(4))
        for stage in (ACTOR_UPDATE, CRITIC_UPDATE):
            differs = not torch.isclose(whole, split)
            assert bool(split_effect(stage, {MODE: mode}, version)) == differs, mode


@pytest.mark.parametrize(
    ("settings", "version", "is_affected"),
    [
        ({}, "0.9.0", False),
        ({}, "0.9.1+local", False),
        ({}, None, True),
        ({"trainer.use_v1": "True"}, None, False),
        ({MODE: "seq-mean-token-mean"}, None, False),
        ({MODE: "seq-mean-token-mean"}, "0.3.0.post1", True),
        ({MODE: "seq-mean-token-mean"}, "0.10.0.dev0", True),
        ({MODE: "seq-mean-token-mean", "trainer.use_legacy_worker_impl": "disable"}, "0.7.1", True),
        ({MODE: "unknown"}, NEWEST, True),
        ({MODE: NORMED, SCALE: "unknown"}, NEWEST, True),
        ({POLICY_LOSS: "my_own"}, NEWEST, True),
    ],
)
def test_what_the_table_lacks_counts_as_affected(settings, version, is_affected):
    assert bool(split_effect(ACTOR_UPDATE, settings, version)) == is_affected
    assert split_effect(ACTOR_LOGPROB, settings, version) is None


def test_a_probes_finding_is_explained_with_the_setting_that_frees_the_split():
    assert f"With {SCALE} set" in explain(ACTOR_UPDATE, {MODE: NORMED, "trainer.use_v1": True})
    assert "With verl 0.9" in explain(CRITIC_UPDATE, {"trainer.use_v1": False})
    assert "do not explain" in explain(ACTOR_UPDATE, {})


@pytest.mark.parametrize(
    ("more", "size", "own", "forward"),
    [
        ("", "actor_micro_batch", 4, "rollout_logprob_micro_batch"),
        ("A.actor.use_dynamic_bsz=True", "max_tokens_per_gpu", 16384, "rollout_logprob_max_tokens"),
    ],
)
def test_whole_runs_leave_dr_grpo_alone_but_for_a_last_resort(tmp_path, more, size, own, forward):
    write_launch(tmp_path, words(f"{DR_GRPO} {more}"))
    plan = search(tmp_path, whole_runs=True)
    rows, keys = plan.configurations, plan.protocol.search
    assert keys.left_alone.startswith(f"The search keeps {size}.")
    assert SCALE in keys.left_alone
    usual = [row.settings() for name, row in rows.items() if name not in keys.loss_changes]
    assert {row[size] for row in usual} == {own}
    assert len({row[forward] for row in usual}) == 6
    assert {getattr(rows[name], size) for name in keys.loss_changes} == {own // 4, own // 2}
    assert keys.last_resorts == list(keys.loss_changes)

    write_launch(tmp_path, words(f"{DR_GRPO} {more} {SCALE}=1024"))
    freed = search(tmp_path, whole_runs=True)
    keys = freed.protocol.search
    assert (keys.loss_changes, keys.left_alone, max(values_of(freed, size))) == ({}, None, 8 * own)


@pytest.mark.parametrize(
    "options",
    [
        {"varied": {"actor_micro_batch": [2, 4, 8]}},
        {"fixed": {"actor_micro_batch": 8}},
        {"maximize": "actor_micro_batch"},
    ],
)
def test_a_split_that_the_user_asks_for_is_tried_and_its_effect_is_stated(tmp_path, options):
    write_launch(tmp_path, words(f"{DR_GRPO} {QWEN}"))
    plan = search(tmp_path, whole_runs=True, **options)
    rows, keys = plan.configurations, plan.protocol.search
    assert any(row.actor_micro_batch == 8 for row in rows.values())
    assert {*keys.loss_changes} == {n for n, row in rows.items() if row.actor_micro_batch != 4}
    assert keys.last_resorts == []


def test_the_release_is_that_of_the_environment_which_the_script_uses(tmp_path):
    for name, version in (("old", "0.6.1"), ("new", NEWEST)):
        (tmp_path / name / f"lib/python3.12/site-packages/verl-{version}.dist-info").mkdir(
            parents=True
        )
    (tmp_path / "old/bin").mkdir()
    (tmp_path / "old/bin/activate").touch()
    python = str(tmp_path / "new/bin/python")
    for before, version in (
        ("", NEWEST),
        (f"source {tmp_path}/old/bin/activate", "0.6.1"),
        ("conda activate mine", None),
    ):
        script = write_launch(tmp_path / f"{version}", words(GRPO), before=before)
        assert installed_version(script, python) == version


@pytest.mark.parametrize(("size", "is_kept"), [(4, True), (128, False)])
def test_suggest_keeps_the_size_unless_nothing_fits(tmp_path, size, is_kept):
    more = f"A.actor.ppo_micro_batch_size_per_gpu={size} data.max_response_length=4096"
    write_launch(tmp_path, words(f"{DR_GRPO} {QWEN} {more}"))
    options = {"accelerator": "H100", "verl_version": NEWEST}
    found, _ = suggestion_with_plan(tmp_path / "run.sh", options, 1, tmp_path / "check.json")
    assert {each.case.row.actor_micro_batch == size for each in found.fitting} == {is_kept}
    assert found.advice[0].startswith("actor_micro_batch is left" if is_kept else "Nothing fits")
    assert SCALE in found.advice[0]


def remedy_of(folder, more, tokens):
    """For responses that all have this many tokens."""
    write_launch(folder, words(f"{GRPO} {QWEN} data.max_response_length={tokens} {more}"))
    known = {"verl_version": NEWEST, "mean_prompt_tokens": 256, "mean_response_tokens": tokens}
    [found] = predict(folder / "run.sh", accelerator="H100", **known)
    return found.remedy


def test_a_remedy_changes_such_a_split_only_if_nothing_else_fits(tmp_path):
    large = "A.actor.ppo_micro_batch_size_per_gpu=128"
    assert list(remedy_of(tmp_path, large, 2048).settings) == ["actor_micro_batch"]
    held = remedy_of(tmp_path, f"{large} {MODE}={NORMED}", 2048)
    assert "actor_micro_batch" not in held.settings
    assert held.notes[0].startswith("The split is left alone.")
    changed = remedy_of(tmp_path, f"{large} {MODE}={NORMED}", 30000)
    assert changed.settings["actor_micro_batch"] < 128
    assert changed.notes[0].startswith("This changes the training")


def test_a_remedy_lowers_the_budget_that_the_v1_trainers_critic_reads(tmp_path):
    more = "algorithm.adv_estimator=gae +critic.ppo_infer_max_token_len_per_gpu=2000000"
    remedy = remedy_of(tmp_path, more, 16000)
    assert any(each.startswith("++critic.ppo_infer_max_token_len") for each in remedy.overrides)
