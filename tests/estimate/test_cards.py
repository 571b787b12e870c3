"""`predict` and `suggest` take the GPU from what the user gave, and never guess one in silence."""

import pytest
from click.testing import CliRunner

import rlvram
from rlvram.cli.main import rlvram as command
from rlvram.estimate import cards
from rlvram.estimate.gpus import GPUS

MODEL = "Qwen/Qwen2.5-3B-Instruct"
OPTIONS = ("--model", MODEL, "--gpus", 2)
LAUNCH = (
    "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo "
    f"actor_rollout_ref.model.path={MODEL} actor_rollout_ref.model.lora_rank=64 "
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 trainer.n_gpus_per_node=2 "
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4"
)
LIKELY = ["RTX 4090", "A100 40GB", "L40S", "H100 80GB", "H200"]
A100S = ["A100 40GB", "A100 80GB"]


@pytest.fixture(autouse=True)
def on_a_login_node(monkeypatch):
    monkeypatch.setattr(cards.shutil, "which", lambda name, **_: f"/usr/bin/{name}")


@pytest.fixture
def script(tmp_path):
    def write(header="", launch=LAUNCH):
        (tmp_path / "run.sh").write_text(f"#!/bin/bash\n#SBATCH {header}\n{launch}\n")
        return tmp_path / "run.sh"

    return write


def gpus_of(answers):
    return [each["accelerator"] for each in answers]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("--gres=gpu:h100:2", ["H100 80GB"]),
        ("--gpus=nvidia_h100_80gb_hbm3:2", ["H100 80GB"]),
        ("--gpus-per-node=geforce_rtx_3090:2", ["RTX 3090"]),
        ("--gres=gpu:mi300x:2", ["MI300X"]),
        ("--gres=gpu:a100:2", A100S),
        ("--gres=gpu:a100l:2", ["A100 80GB"]),
        ("--gres=gpu:a100:2 --constraint=gpu80", ["A100 80GB"]),
        ("--gres=gpu:a100:2,gpumem:40g", ["A100 40GB"]),
        ("--gres=gpu:a800:2 -C ib&80gb", ["A800 80GB"]),
        ("--gpus=2 -C 'GPU_SKU:A100_SXM4&GPU_MEM:80GB'", ["A100 80GB"]),
        ("--gpus=2 -C 'h200|l40s'", ["L40S", "H200"]),
        ("--gpus=2 -C 'a100|gpu80'", ["A100 40GB", "H100 80GB", "A100 80GB"]),
        ("--gpus=2 -C '(a100&80gb)|l40s'", ["L40S", "A100 80GB"]),
        ("--gpus=2 -C 'h200&(intel|amd)'", ["H200"]),
        ("--gpus=2 -C '[h200*1&l40s*1]'", ["L40S", "H200"]),
        ("--gpus=2 -C 'h100|p100'", LIKELY),
        ("--gpus=2 -C '!h100'", LIKELY),
        ("--gres=gpu:h100-96:2", ["H100 NVL"]),
        ("--gpus=2 --partition=a100-16", A100S),
        ("--gpus=2 -C 'gpu&hbm80g'", ["H100 80GB", "A100 80GB"]),
        ("--gpus=2 --partition=gpuH200x8", ["H200"]),
        ("--gres=gpu:l40s:2 --partition=gpu_h100", ["L40S"]),
        ("--gpus=2 --partition=gpu_h100,shared", LIKELY),
        ("--gpus=2 -C 128gb", LIKELY),
        ("--gres=gpu:tesla:2", LIKELY),
    ],
)
def test_the_header_names_the_gpu(cli, script, header, expected):
    assert gpus_of(cli("predict", script(header))) == expected


def test_a_request_in_a_command_counts_too(cli, script):
    launch = f"srun --gres=gpu:h200:2 {LAUNCH}"
    assert gpus_of(cli("predict", script(launch=launch))) == ["H200"]


@pytest.mark.parametrize(
    "header",
    [
        *(f"--gres=gpu:{name}:2" for name in ("a100_3g.20gb", "a100_20gb", "h100-47")),
        "--gpus=2 -C a100_3g.20gb",
        "--gres=gpu:a100:2 -p a100-mig",
    ],
)
def test_a_mig_slice_needs_its_capacity(cli, script, header):
    sliced = script(header)
    assert "--capacity-mib" in cli("predict", sliced, exit_code=2)
    [answer] = cli("predict", sliced, "--capacity-mib", 19968)
    assert answer["accelerator"] == "GPU of 19,968 MiB"


def test_a_sites_mig_slice_matters_only_if_it_decides(cli, script, tmp_path):
    (site := tmp_path / "site.yaml").write_text("gpu_type: a100_3g.20gb\n")
    assert "--capacity-mib" in cli("predict", script(), "--site", site, exit_code=2)
    [answer] = cli("predict", script(), "--site", site, "--capacity-mib", 19968)
    assert answer["device_capacity_mib"] == 19968
    assert gpus_of(cli("predict", script("--gres=gpu:h100:2"), "--site", site)) == ["H100 80GB"]


def test_a_stated_capacity_keeps_the_gpu_that_has_it(cli, script):
    amd = script("--gres=gpu:mi250x:2")
    [plain], [sized] = cli("predict", amd), cli("predict", amd, "--capacity-mib", 65520)
    assert (sized["accelerator"], sized["upper_mib"]) == ("MI250X", plain["upper_mib"])


def test_an_open_gpu_gets_each_answer_that_naming_it_would(cli, script):
    answers = cli("predict", script())
    assert gpus_of(answers) == LIKELY
    assert (answers[0]["predicted_state"], answers[-1]["verdict"]) == ("memory_failure", "fits")
    for answer in answers:
        [named] = cli("predict", script(), "--accelerator", answer["accelerator"])
        assert named | {"notes": []} == answer | {"notes": []}
    assert gpus_of(cli("predict", script(), "--limit-mib", 60000)) == LIKELY[3:]


def test_the_option_wins_over_the_header_and_that_over_the_site(cli, script, tmp_path, monkeypatch):
    site = tmp_path / "site.yaml"
    site.write_text("gpu_type: a100\nconstraint: 80gb\n")
    assert gpus_of(cli("predict", script(), "--site", site)) == ["A100 80GB"]
    assert [each.accelerator for each in rlvram.predict(script(), site=site)] == ["A100 80GB"]
    monkeypatch.setenv("RLVRAM_SITE", str(site))
    assert gpus_of(cli("predict", script("--gres=gpu:a100:2"))) == ["A100 80GB"]
    h100s = script("--gres=gpu:h100:2")
    assert gpus_of(cli("predict", h100s)) == ["H100 80GB"]
    assert gpus_of(cli("predict", h100s, "--accelerator", "L40S")) == ["L40S"]


def test_options_or_a_table_alone_keep_their_one_answer(cli, tmp_path):
    table = tmp_path / "table.csv"
    header = "configuration_id,model_id,gpu_count,actor_micro_batch,vllm_gpu_memory_utilization"
    table.write_text(f"{header}\na,{MODEL},2,8,0.6\nb,{MODEL},2,4,0.6\n")
    assert gpus_of(cli("predict", *OPTIONS)) == ["A100 40GB"]
    assert gpus_of(cli("predict", table)) == ["A100 40GB"] * 2
    both = cli("predict", table, "--accelerator", "A100")
    assert ([each["configuration_id"] for each in both], gpus_of(both)) == ([*"aabb"], A100S * 2)


def test_a_named_gpu_replaces_a_protocols_capacity(cli):
    answers = cli("predict", "host_capacity", "--accelerator", "H100")
    limits = {(each["device_capacity_mib"], each["margin_limit_mib"]) for each in answers}
    assert limits == {(81559, 77481)}


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_a_size_in_a_log_gives_a_gpu_of_that_size(gpu):
    seen_mib = gpu.capacity_mib - gpu.reserved_mib
    [sized], _ = cards.narrowed(cards.log_clues(None, seen_mib))
    assert sized.capacity_mib - sized.reserved_mib == pytest.approx(seen_mib, rel=0.007)
    assert cards.narrowed(cards.log_clues(gpu.name, seen_mib))[0] == [gpu]


@pytest.mark.parametrize(
    ("total", "expected"),
    [("79.11", ["H100 80GB"]), ("39.50", ["A100 40GB"]), ("55.00", ["GPU of 56,320 MiB"])],
)
def test_a_logs_error_shows_its_gpu(cli, tmp_path, total, expected):
    log = tmp_path / "run.log"
    log.write_text(f"+ {LAUNCH}\n")
    assert gpus_of(cli("predict", log)) == LIKELY
    with log.open("a") as file:
        file.write(
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a "
            f"total capacity of {total} GiB of which 1.02 GiB is free.\n"
        )
    assert gpus_of(cli("predict", log)) == expected


@pytest.mark.nvml
def test_this_machine_counts_without_slurm_or_inside_an_allocation(cli, script, nvml, monkeypatch):
    nvml.load_in_this_process()
    nvml.set(name="NVIDIA GeForce RTX 3090", capacity_mib=24576)
    assert gpus_of(cli("predict", script())) == LIKELY
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node1")
    assert gpus_of(cli("predict", script())) == LIKELY  # salloc's shell, on the login node
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    assert gpus_of(cli("predict", script())) == ["RTX 3090"]
    monkeypatch.delenv("SLURM_JOB_ID")
    monkeypatch.setattr(cards.shutil, "which", lambda *_, **__: None)
    assert gpus_of(cli("predict", *OPTIONS)) == ["RTX 3090"]
    assert gpus_of(cli("predict", script("--gres=gpu:h100:2"))) == ["H100 80GB"]
    nvml.set(name="NVIDIA Z1", capacity_mib=30000)
    [answer] = cli("predict", script())
    assert (answer["accelerator"], answer["device_capacity_mib"]) == ("NVIDIA Z1", 30000)


def test_the_first_line_names_the_gpu(cli, script):
    for arguments, name in (
        (("predict", *OPTIONS), "A100 40GB"),
        (("predict", "host_capacity"), "A100 40GB"),
        (("predict", script()), "RTX 4090"),
        (("suggest", *OPTIONS, "--accelerator", "h100"), "H100 80GB"),
    ):
        lines = cli(*arguments, text=True).splitlines()
        assert name in lines[0]
        assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("header", "name", "is_assumed"),
    [("", "A100 40GB", True), ("-G a800:2", "A800 40GB", True), ("-G h200:2", "H200", False)],
)
def test_suggest_answers_for_one_gpu_and_says_if_it_is_assumed(
    cli, script, header, name, is_assumed
):
    suggestion = cli("suggest", script(header), "--utilization", 0.5, "--micro-batch", 4)
    assert suggestion["accelerator"] == name
    assert any(f"The {name} is assumed" in note for note in suggestion["notes"]) == is_assumed


@pytest.mark.parametrize(
    ("header", "said"),
    [
        ("-G 2", "Nothing names the GPU"),
        ("-G a100:2", "may be the A100 40GB or A100 80GB"),
        ("-G 2 -p gpu_h100", "The H100 80GB is assumed"),
    ],
)
@pytest.mark.lengthy
def test_fit_says_which_gpu_it_assumes(script, tmp_path, monkeypatch, header, said):
    monkeypatch.undo()  # Slurm's programs are then looked for as usual
    monkeypatch.chdir(tmp_path)
    words = ["fit", str(script(header)), "--executor", "slurm", "--dry-run"]
    assert said in " ".join(CliRunner().invoke(command, words).output.split())
