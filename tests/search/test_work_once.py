"""A search reads its script's settings once, however many candidates it has."""

from collections import Counter

from support.engines import A, search, words, write_launch

from rlvram.estimate.launches import script_cases
from rlvram.estimate.metadata.from_checkpoint import ModelFinder
from rlvram.frameworks.verl import overrides
from rlvram.frameworks.verl.scripts import settings
from rlvram.frameworks.verl.scripts.reading import one_reading, read_command

MARKER = "trainer.experiment_name=counted"
LAUNCH = words(
    "algorithm.adv_estimator=grpo A.model.path=Qwen/Qwen2.5-3B-Instruct A.rollout.name=vllm "
    "data.train_batch_size=256 A.actor.ppo_mini_batch_size=64 trainer.n_gpus_per_node=4 "
    f"A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.log_prob_micro_batch_size_per_gpu=4 {MARKER}"
)


def test_drafting_and_predicting_a_search_read_its_settings_once(tmp_path, monkeypatch):
    write_launch(tmp_path, LAUNCH)
    calls = Counter()
    parse_override, own_config = overrides.parse_override, settings.own_config

    def counted_parse(argument):
        calls[argument] += 1
        return parse_override(argument)

    def counted_config(*arguments):
        calls["configs"] += 1
        return own_config(*arguments)

    monkeypatch.setattr(overrides, "parse_override", counted_parse)
    monkeypatch.setattr(settings, "own_config", counted_config)
    with one_reading():
        plan = search(tmp_path)
        cases = script_cases(plan, ModelFinder({}))
    assert len(cases) >= 100
    assert calls["configs"] == 1
    assert 0 < calls[MARKER] < 10


def test_predictions_read_the_script_with_the_sites_variables(tmp_path, monkeypatch):
    monkeypatch.delenv("RESPONSES", raising=False)
    launch = f"python3 -m verl.trainer.main_ppo {' '.join(LAUNCH)} {A}.rollout.n=${{RESPONSES:-2}}"
    (tmp_path / "run.sh").write_text(launch)
    plan = search(tmp_path)
    cases = script_cases(plan, ModelFinder({}), site_variables={"RESPONSES": "8"})
    assert {case.row.rollout_n for case in cases} == {8}


def test_a_kept_reading_is_dropped_when_a_sourced_file_changes(tmp_path):
    (tmp_path / "run.sh").write_text(
        f". ./own.sh; python3 -m verl.trainer.main_ppo {A}.rollout.n=$N"
    )
    (tmp_path / "own.sh").write_text("N=2")
    with one_reading():
        first = read_command(["bash", "run.sh"], tmp_path, {})
        assert read_command(["bash", "run.sh"], tmp_path, {}) is first
        (tmp_path / "own.sh").write_text("N=8")
        again = read_command(["bash", "run.sh"], tmp_path, {})
        assert again.overrides.texts[f"{A}.rollout.n"] == "8"
