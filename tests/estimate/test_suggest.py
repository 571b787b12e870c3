import pytest

from rlvram.protocols.planning.load import load_plan

QWEN_7B = ("--model", "Qwen/Qwen2.5-7B-Instruct")
GRANITE = ("--model", "ibm-granite/granite-3.3-2b-instruct")


def ids(options):
    return [each["configuration_id"] for each in options]


@pytest.mark.parametrize(
    "options",
    [
        (*QWEN_7B, "--gpus", 4),
        (*GRANITE, "--gpus", 3, "--workload", "math", "--lora-rank", 16),
        (*GRANITE, "--gpus", 2, "--max-prompt-length", 4096, "--max-response-length", 4096),
    ],
)
def test_the_protocol_plans_and_predicts_as_suggested(cli, tmp_path, options):
    path = tmp_path / "new" / "check.json"
    suggestion = cli("suggest", *options, "--out", path)
    plan = load_plan(path)
    assert plan.run_count == suggestion["runs"] == 3 * len(plan.configurations)
    assert plan.max_reserved_gpu_hours == suggestion["max_reserved_gpu_hours"]
    assert {each["verdict"] for each in suggestion["fitting"]} == {"fits"}
    offered = {o["configuration_id"]: o for o in suggestion["doubtful"] + suggestion["fitting"]}
    for prediction in cli("predict", path):
        assert prediction.items() <= offered[prediction["configuration_id"]].items()
    assert "already exists" in cli("suggest", *options, "--out", path, exit_code=2)


def test_each_doubtful_setting_is_settled_by_one_that_runs(cli):
    suggestion = cli("suggest", *GRANITE, "--gpus", 2, "--max-response-length", 4096)
    runs = suggestion["protocol"]["configurations"]
    assert len(runs) < len(suggestion["doubtful"])
    for doubtful in (each["settings"] for each in suggestion["doubtful"]):
        sizes = ("actor_micro_batch", "vllm_gpu_memory_utilization")
        assert any(all(run[size] >= doubtful[size] for size in sizes) for run in runs)


def test_given_settings_are_not_searched_and_the_best_is_confirmed(cli):
    fixed = ("--offload", "--utilization", 0.6)
    suggestion = cli("suggest", *QWEN_7B, "--gpus", 4, *fixed, "--seeds", 1)
    assert ids(suggestion["fitting"]) == [f"offload-mb{n}-util0.6" for n in (16, 8, 4, 2, 1)]
    assert ids(suggestion["protocol"]["configurations"]) == ["offload-mb16-util0.6"]
    assert (suggestion["runs"], suggestion["max_reserved_gpu_hours"]) == (1, 2)
    assert suggestion["protocol"]["host_memory_mib"] > 345 * 1024  # the most that was measured


def test_when_nothing_fits_it_says_what_to_change(cli, tmp_path):
    suggestion = cli("suggest", *QWEN_7B, "--gpus", 2, "--out", tmp_path / "check.json")
    assert (suggestion["fitting"], suggestion["protocol"]) == ([], None)
    assert "weight_sync" in suggestion["advice"][0]
    assert suggestion["advice"][1].startswith("Use 4 GPUs")
    assert not (tmp_path / "check.json").exists()


@pytest.mark.parametrize("gpus", [2, 4])
def test_the_text_fits_80_columns(cli, gpus):
    assert max(map(len, cli("suggest", *QWEN_7B, "--gpus", gpus, text=True).splitlines())) <= 80


def test_a_batch_that_verl_would_reject_is_refused(cli):
    assert "divisible" in cli("suggest", *GRANITE, "--gpus", 3, "--batch-size", 32, exit_code=2)
