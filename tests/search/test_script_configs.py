"""A script's YAML files are found and merged as real Hydra does it."""

import pytest
from support.engines import A, composed, search, values_of, words, write_launch
from support.verl import NEWEST, verl_folder

from rlvram.estimate.launches import read_script
from rlvram.frameworks.verl.scripts.settings import script_settings
from rlvram.protocols.errors import InputError

ENTRY = 'import hydra\n@hydra.main(config_path="conf", config_name="mine")\ndef main(config): ...'
SIZES = words("A.actor.ppo_micro_batch_size_per_gpu=4 trainer.n_gpus_per_node=8")
UTILIZATION = f"{A}.rollout.gpu_memory_utilization"
ON_VERLS = "hydra: {searchpath: [pkg://verl.trainer.config]}\ndefaults: [ppo_trainer, _self_]\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_as_hydra(keys, hydras):
    keys = {key: text for key, text in keys.items() if not key.startswith("hydra.")}
    assert keys.keys() == hydras.keys()
    for key, value in hydras.items():
        if isinstance(value, bool | int | str):
            assert str(value) in (keys[key], keys[key].replace("_", "")), key  # as in 100_000


@pytest.mark.verl
@pytest.mark.parametrize(
    ("version", "name", "choices"),
    [
        ("0.2", "ppo_trainer", []),
        ("0.5.0", "ppo_megatron_trainer", []),
        ("0.6.1", "ppo_trainer", []),
        ("0.7.1", "ppo_megatron_trainer", []),
        (NEWEST, "ppo_megatron_trainer", []),
        (NEWEST, "ppo_trainer", ["model_engine=veomni"]),
    ],
)
def test_verls_own_configs_merge_as_in_hydra(tmp_path, version, name, choices):
    script = write_launch(tmp_path, [f"--config-name={name}", *choices], version)
    hydras, _ = composed(verl_folder(version) / "verl/trainer/config", name, choices)
    assert_as_hydra(script_settings(script).config.keys, hydras)
    assert tmp_path / f"verl/trainer/config/{name}.yaml" in script_settings(script).config.files


@pytest.mark.parametrize("choices", [[], ["size=large"], ["+experiment=quick"]])
def test_groups_packages_and_search_paths_merge_as_in_hydra(tmp_path, choices):
    write(
        tmp_path,
        {
            "app/main.py": ENTRY,
            "app/conf/mine.yaml": (
                f"hydra: {{searchpath: ['file://{tmp_path}/common']}}\na: 1\nb: 1\n"
                "defaults: [_self_, base, {size: small}, {optional absent: x}, {part@x.y: one}]"
            ),
            "common/base.yaml": "defaults: [{/part: two}]\nb: 2",
            "app/conf/size/small.yaml": "n: 1",
            "app/conf/size/large.yaml": "# @package _global_\na: 9",
            "app/conf/part/one.yaml": "defaults: [two, _self_]\nk: one",
            "app/conf/part/two.yaml": "k: two\nj: 2",
            "app/conf/experiment/quick.yaml": "# @package _global_\nb: 7",
        },
    )
    script = write_launch(tmp_path, [*choices, "++data.train_batch_size=1"], entry="app.main")
    hydras, _ = composed(tmp_path / "app/conf", "mine", choices)
    assert_as_hydra(script_settings(script).config.keys, hydras)
    assert script_settings(script).config.missing == []
    assert {"mine.yaml", "base.yaml", "two.yaml"} < {
        path.name for path in script_settings(script).config.files
    }


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ([], "app/conf/mine.yaml"),
        (["--config-path=../other", "--config-name", "theirs.yaml"], "other/theirs.yaml"),
        (["--config-dir", "other", "-cn", "theirs"], "other/theirs.yaml"),
    ],
)
def test_the_arguments_win_over_the_yaml_which_needs_no_verl(tmp_path, options, place):
    own = f"data: {{train_batch_size: 8, seed: 1}}\n{A}: {{rollout: {{n: '${{data.seed}}'}}}}"
    write(tmp_path, {"app/main.py": ENTRY, place: ON_VERLS + own})
    script = write_launch(tmp_path, [*options, "data.seed=5", *SIZES], entry="app.main")
    assert (script_settings(script).config.files, script_settings(script).config.missing) == (
        [tmp_path / place],
        [],
    )
    found = [
        script_settings(script).text(key) for key in ("data.train_batch_size", f"{A}.rollout.n")
    ]
    assert found == ["8", "5"]


def test_a_prediction_reads_the_config_that_the_entry_point_names(tmp_path, monkeypatch):
    write(tmp_path, {"main.py": ENTRY, "conf/mine.yaml": ON_VERLS + "data: {max_prompt_length: 9}"})
    write_launch(tmp_path, SIZES, entry="main")
    monkeypatch.chdir(tmp_path)
    columns, _ = read_script(tmp_path / "run.sh", [], {"model_id": "any"})
    assert columns["max_prompt_length"] == "9"


def test_a_config_that_the_script_writes_is_read(tmp_path):
    text = f"{ON_VERLS}{A}: {{rollout: {{gpu_memory_utilization: $U, n: $(nproc)}}}}"
    before = f"U=0.7\nmkdir -p conf\ncat > conf/made.yaml <<END\n{text}\nEND"
    options = [f"--config-path={tmp_path}/conf", "--config-name=made"]
    script = write_launch(tmp_path, [*options, *SIZES], before=before)
    assert (script_settings(script).text(UTILIZATION), script_settings(script).config.files) == (
        "0.7",
        [],
    )
    assert script_settings(script).text(f"{A}.rollout.n") is None


def test_a_config_with_verls_name_is_missing_from_another_folder(tmp_path):
    script = write_launch(tmp_path, [f"--config-path={tmp_path}/conf", *SIZES])
    assert script_settings(script).config.missing == ["ppo_trainer.yaml"]


@pytest.mark.parametrize("files", [{}, {"conf/mine.yaml": "defaults: [lost, _self_]"}])
def test_a_missing_config_is_named_and_none_of_its_values_is_guessed(tmp_path, files):
    write(tmp_path, files)
    given = words("--config-path=conf --config-name=mine A.actor.fsdp_config.param_offload=True")
    script = write_launch(tmp_path, [*given, *SIZES])
    name = "lost.yaml" if files else "mine.yaml"
    assert script_settings(script).config.missing == [name]
    plan = search(tmp_path)
    assert any(name in warning for warning in plan.warnings)
    assert values_of(plan, "parameter_offload") == {False, True}
    assert values_of(plan, "actor_micro_batch") == {1, 2, 4}  # whatever the batch, these divide it
    assert values_of(plan, "vllm_gpu_memory_utilization") == {None}


@pytest.mark.parametrize(
    ("text", "cause"), [("defaults: [mine]", "include each other"), ("a: [", "not valid YAML")]
)
def test_a_broken_config_is_refused(tmp_path, text, cause):
    write(tmp_path, {"conf/mine.yaml": text})
    script = write_launch(tmp_path, ["--config-path=conf", "--config-name=mine", *SIZES])
    with pytest.raises(InputError, match=cause):
        script_settings(script)
