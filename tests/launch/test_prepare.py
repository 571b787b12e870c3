"""`prepare`, and what real verl makes of the files that it writes."""

import json
import runpy

import pytest
from click.testing import CliRunner
from support.verl import (
    NEWEST,
    make_trainer,
    search_path,
    verl_folder,
    write_model,
    write_protocol,
)

from rlvram.cli.main import rlvram
from rlvram.launch.data.public_datasets import SOURCES, read_examples
from rlvram.launch.payload.rlvram_reward import compute_score, score_code
from rlvram.launch.trainers.verl.trainer import data_problems

pytest.importorskip("datasets")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

SMALL = {"train_batch_size": 4, "gpu_count": 1, "actor_micro_batch": 1}
WORKLOADS = ("gsm8k", "math", "code_standard", "longer_prompt_code")


def words(count):
    return " ".join(["word"] * count)


# Written for these tests, in the columns of the real data sets.
GSM8K = [{"question": words(n), "answer": f"So.\n#### {n},000"} for n in (2000, 5, 6, 7, 8, 9)]
MATH = [
    {"problem": words(n), "solution": rf"Not \boxed{{1}} but $\boxed{{\frac{{1}}{{{n}}}}}$."}
    for n in range(3, 9)
]
CODE = [{"description": words(n), "tests": "unused"} for n in (10, 700, 400, 3000, 20, 410, 690)]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def read(folder, name):
    return parquet.read_table(folder / "root" / "data" / name).to_pylist()


def prepare(folder, *arguments):
    (folder / "site.yaml").write_text("data_root: root\nmodel_cache: hub\n")
    arguments = ["prepare", *map(str, arguments), "--site", str(folder / "site.yaml"), "--json"]
    result = CliRunner().invoke(rlvram, arguments, catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture
def folder(tmp_path):
    tmp_path /= "it's 100%20, a=b"
    write_model(tmp_path / "model")
    for split in ("train", "test"):
        write_parquet(tmp_path / "gsm8k" / "main" / f"{split}-00000.parquet", GSM8K)
    (tmp_path / "math.jsonl").write_text("\n".join(map(json.dumps, MATH)), encoding="utf-16")
    write_parquet(tmp_path / "code.parquet", CODE)
    return tmp_path


@pytest.fixture
def prepared(folder):
    rows = [{"workload_id": name, **SMALL} for name in WORKLOADS]
    protocol = write_protocol(folder, rows, model="model")
    files = ("gsm8k", "math.jsonl", "code.parquet", "code.parquet")
    sources = [f"--from={w}={folder / f}" for w, f in zip(WORKLOADS, files, strict=True)]
    code, said = prepare(folder, protocol, *sources)
    assert (code, said["problems"]) == (0, [])
    return folder


def test_a_trl_protocol_gets_its_built_in_workloads_too(folder):
    rows = [{"workload_id": name, **SMALL} for name in ("gsm8k", "generated")]
    protocol = write_protocol(folder, rows, model="model", trainer="trl")
    code, said = prepare(folder, protocol, f"--from=gsm8k={folder / 'gsm8k'}")
    assert (code, {file["workload_id"] for file in said["files"]}) == (0, {"gsm8k"})
    assert len(read(folder, "gsm8k/train.parquet")) == 5


def test_long_prompts_are_dropped_and_final_answers_kept(prepared):
    truths = [row["reward_model"]["ground_truth"] for row in read(prepared, "gsm8k/train.parquet")]
    assert truths == ["5000", "6000", "7000", "8000", "9000"]
    assert read(prepared, "math/test.parquet")[0]["reward_model"]["ground_truth"] == r"\frac{1}{3}"


def test_code_workloads_start_with_prompts_of_the_published_lengths(prepared):
    def order(name):
        rows = read(prepared, f"codecontests/{name}/train.parquet")
        return [row["extra_info"]["index"] for row in rows]

    assert order("standard") == [2, 5, 4, 0]
    assert order("heavy_tail") == [1, 6, 5, 2, 4, 0]


def test_files_are_kept_unless_forced_and_rebuilt_to_the_same_bytes(prepared):
    arguments = ["gsm8k", "--model", prepared / "model", "--from", prepared / "gsm8k"]
    kept, written = (prepare(prepared, *arguments, *more)[1]["files"] for more in ([], ["--force"]))
    assert [file["action"] for file in kept + written] == ["kept"] * 2 + ["written"] * 2
    assert [file["sha256"] for file in kept] == [file["sha256"] for file in written]


def test_a_data_set_is_read_by_its_hub_id(folder, monkeypatch):
    """datasets takes a folder of that name for the repository, so no network is used."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    write_parquet(folder / "deepmind/code_contests/data/train-00000-of-00001.parquet", CODE)
    monkeypatch.chdir(folder)
    examples = read_examples(SOURCES["code_standard"], "train", None)
    assert [example.index for example in examples] == list(range(len(CODE)))


def own_rows(*lengths, data_source="openai/gsm8k"):
    return [
        {
            "data_source": data_source,
            "prompt": [{"role": "user", "content": words(length)}],
            "reward_model": {"style": "rule", "ground_truth": "1"},
        }
        for length in lengths
    ]


def test_one_long_prompt_in_an_own_files_only_batch_fails_the_check(folder):
    write_parquet(folder / "mine.parquet", own_rows(5, 1023, 5, 1022, 5))
    keys = {"model": "model", "workloads": {"mine": {"train": "mine.parquet"}}}
    code, said = prepare(folder, write_protocol(folder, [{"workload_id": "mine", **SMALL}], **keys))
    assert code == 1
    assert "gives 3 prompts of at most 1024 tokens" in said["problems"][0]["cause"]
    row = {"workload_id": "mine", "train_max_samples": 5, **SMALL}
    assert prepare(folder, write_protocol(folder, [row], **keys))[0] == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["maths"], "did you mean math"),
        (["gsm8k", "math", "--from", "gsm8k"], "which workload"),
        (["gsm8k", "--from", "absent"], "does not exist"),
        (["gsm8k", "--from", "model"], "holds no train data"),
        (["gsm8k", "--from", "math.jsonl"], "no train row with question and answer"),
        (["gsm8k", "--from", "torn.parquet"], "cannot be read as parquet"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(folder, monkeypatch, arguments, said):
    monkeypatch.chdir(folder)
    (folder / "torn.parquet").write_bytes((folder / "code.parquet").read_bytes()[:200])
    code, answer = prepare(folder, *arguments, "--model", "model")
    assert code == 2
    assert said in json.dumps(answer["problems"])
    assert not (folder / "root").exists()


@pytest.mark.verl
def test_verls_data_set_and_rewards_accept_the_files_and_doctor_finds_bad_ones(prepared):
    write_parquet(prepared / "long.parquet", own_rows(5, 1023, 5, 1022, 5))
    write_parquet(prepared / "unscored.parquet", own_rows(5, 5, 5, 5, data_source="mine"))
    own = {name: {"train": f"{name}.parquet"} for name in ("long", "unscored")}
    rows = [{"workload_id": name, **SMALL} for name in (*WORKLOADS, *own)]
    site = {"environment": {"PYTHONPATH": search_path(prepared, NEWEST)}}
    trainer = make_trainer(prepared, rows, site, model="model", workloads=own)
    unscored, long = data_problems(trainer)
    assert "not implemented for data_source='mine'" in unscored.cause
    assert "gives 3 prompts" in long.cause


@pytest.mark.verl
def test_verls_rewards_tell_right_from_wrong_by_the_ground_truth(prepared):
    rewards = verl_folder(NEWEST) / "verl" / "utils" / "reward_score"
    for workload, module, right, wrong in (
        ("gsm8k", "gsm8k.py", "#### 5,000", "#### 5"),
        ("math", "math_reward.py", r"\boxed{\frac{1}{3}}", r"\boxed{1}"),
    ):
        score = runpy.run_path(str(rewards / module))["compute_score"]
        truth = read(prepared, f"{workload}/train.parquet")[0]["reward_model"]["ground_truth"]
        assert (score(right, truth), score(wrong, truth)) == (1, 0)


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("", 0),
        ("I do not know.", 0),
        ("(" * 10_000, 0),
        ("x = '\0'", 0),
        ("x = 'print(input())'", 0.25),
        ("Here:\n```python\nprint(1)\n```", 0.5),
        ("```\nbad code here\n```\n```py\nimport sys\nprint(sys.stdin.read())", 1),
    ],
    ids=range(7),
)
def test_code_reward(response, score):
    assert score_code("rlvram/code", response, "") == score


def test_code_is_never_executed_even_under_verls_own_data_source(tmp_path):
    response = f"print(open({str(tmp_path / 'ran')!r}, 'w'))"
    assert compute_score("codecontests", response, "", extra_info={}) == 0.5
    assert not (tmp_path / "ran").exists()
