"""The trl trainer's commands, its prompts, and a real step."""

import json
import subprocess
import venv

import pytest

from rlvram.launch.environment import process_environment
from rlvram.launch.payload import trl_prompts
from rlvram.launch.trainer import RunContext
from rlvram.launch.trainers.trl import TrlTrainer
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site

QUICKSTART = load_plan("quickstart")
TINY = {
    "workload_id": "generated",
    "actor_micro_batch": 2,
    "train_batch_size": 1,
    "rollout_n": 4,
    "max_prompt_length": 8,
    "max_response_length": 4,
    "lora_rank": 2,
}


def trainer_of(folder, row=None, site=None, **changes):
    protocol = QUICKSTART.protocol.model_dump(exclude_unset=True) | changes
    protocol["configurations"] = [TINY | (row or {})]
    protocol["resource_cap"]["maximum_reserved_gpu_hours"] = 10
    (folder / "protocol.json").write_text(json.dumps(protocol))
    site = Site(data_root=str(folder / "root"), **(site or {}))
    return TrlTrainer(load_plan(folder / "protocol.json"), site)


def invocation_of(trainer, folder):
    (row,) = trainer.plan.configurations.values()
    (folder / "configuration.json").write_text(row.model_dump_json())
    variables = {
        "CUDA_VISIBLE_DEVICES": "2,3",
        "RLVRAM_CONFIG": str(folder / "configuration.json"),
        "RLVRAM_EVENTS": str(folder / "events.jsonl"),
        "RLVRAM_SEED": "7",
    }
    return trainer.invocation(RunContext(row, 7, folder, folder / "work", folder, variables))


def test_quickstart_is_three_micro_batches_by_three_seeds_within_4_gib():
    assert [row.actor_micro_batch for row in QUICKSTART.configurations.values()] == [1, 4, 8]
    assert QUICKSTART.run_count == 9
    assert QUICKSTART.protocol.device_capacity_mib <= 4096
    assert QUICKSTART.warnings == []


def test_a_host_run_is_offline_and_sees_no_gpu(tmp_path):
    invocation = invocation_of(trainer_of(tmp_path), tmp_path)
    assert "--device=cpu" in invocation.argv
    assert invocation.variables["CUDA_VISIBLE_DEVICES"] == ""
    assert invocation.variables["HF_HUB_OFFLINE"] == "1"
    assert any(word.endswith(QUICKSTART.protocol.model_revision) for word in invocation.argv)


def test_each_gpu_gets_a_process_that_is_never_restarted(tmp_path):
    invocation = invocation_of(trainer_of(tmp_path, device="nvidia", allocation_gpus=2), tmp_path)
    assert {"--nproc-per-node=2", "--max-restarts=0", "--device=cuda"} <= set(invocation.argv)
    assert invocation.variables["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_a_built_in_workload_is_read_and_never_replaced_by_generated_prompts(tmp_path):
    prepared = tmp_path / "root/data/math/train.parquet"
    trainer = trainer_of(tmp_path, {"workload_id": "math"})
    assert trainer.input_files() == {"data/math/train.parquet": prepared}
    assert f"--prompts={prepared}" in invocation_of(trainer, tmp_path).argv
    fixes = {problem.place: problem.fix for problem in trainer.missing_inputs()}
    assert "rlvram prepare" in fixes[str(prepared)]
    prepared.parent.mkdir(parents=True)
    prepared.touch()
    assert str(prepared) not in [problem.place for problem in trainer.missing_inputs()]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"workload_id": "gsm8"}, "gsm8k"),
        ({"parameter_offload": True}, "parameter_offload"),
        ({"test_freq": 1}, "test_freq"),
    ],
)
def test_a_row_that_names_what_the_run_would_lack_is_refused(tmp_path, row, said):
    assert trainer_of(tmp_path, {"vllm_gpu_memory_utilization": 0.3}).plan_problems() == []
    [problem] = trainer_of(tmp_path, row).plan_problems()
    assert said in str(problem)


def test_missing_files_of_an_own_workload_and_a_missing_model_are_named(tmp_path):
    workloads = {"mine": {"train": "mine.parquet", "reward": "score.py"}}
    site = {"model_cache": str(tmp_path)}
    trainer = trainer_of(tmp_path, {"workload_id": "mine"}, site, workloads=workloads)
    places = [problem.place.rsplit("/", 1)[-1] for problem in trainer.missing_inputs()]
    assert places == ["mine.parquet", "score.py", "SmolLM2-135M-Instruct"]


def test_an_environment_without_trl_is_refused(tmp_path):
    venv.create(tmp_path / "bare")
    with pytest.raises(InputError, match="install trl"):
        trainer_of(tmp_path, site={"python": str(tmp_path / "bare/bin/python")}).probe()


class WordTokenizer:
    chat_template = None

    def __call__(self, text):
        return {"input_ids": text.split()}


def test_generated_prompts_fill_their_length_and_follow_the_seed():
    first, again, other = (
        next(trl_prompts.generated_rows(WordTokenizer(), 40, seed)) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(first["prompt"].split()) == 40
    assert sum(map(int, first["prompt"].split()[::2])) == int(first["ground_truth"])


def test_overlong_prompts_of_a_parquet_file_are_passed_over(tmp_path):
    pandas = pytest.importorskip("pandas")
    rows = [
        {"prompt": [{"role": "user", "content": text}], "reward_model": {"ground_truth": "4"}}
        for text in ("far too many words here", "two plus two")
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "train.parquet")
    (row,) = trl_prompts.parquet_rows(str(tmp_path / "train.parquet"), WordTokenizer(), 3)
    assert (row["prompt"], row["ground_truth"]) == ("two plus two", "4")


def test_an_own_reward_is_called_as_verl_calls_it(tmp_path):
    (tmp_path / "score.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info):\n"
        "    return {'score': extra_info['weight'] * (solution_str == ground_truth)}\n"
    )
    columns = {"data_source": "dd", "ground_truth": "44", "extra_info": [{"weight": 3}] * 2}
    assert trl_prompts.own_reward(str(tmp_path / "score.py"))(["4", "5"], **columns) == [3, 0]


@pytest.mark.trl
def test_real_steps_report_their_stages_and_a_gradient(tmp_path):
    pytest.importorskip("trl")
    trainer = trainer_of(tmp_path, {"total_training_steps": 2})
    trainer.fetch()
    assert trainer.missing_inputs() == []
    invocation = invocation_of(trainer, tmp_path)
    environment = process_environment(trainer.site, invocation)
    subprocess.run(invocation.argv, cwd=invocation.cwd, env=environment, check=True, timeout=600)
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    step = ["rollout", "reference_logprob", "actor_update"]
    course = [event.get("stage", event.get("step")) for event in events if "note" not in event]
    assert course == ["initializing", *step, 1, *step, 2]
    first, second = (event for event in events if "step" in event)
    assert first["grad_norm"] > 0
    assert first["learning_rate"] == 3e-6
    assert 4 * 4 < first["num_tokens"] <= 4 * (8 + 4) < second["num_tokens"]
