"""A log gives the same run wherever it is broken, and what it has lost is never guessed."""

import json
import re
import tracemalloc
from random import Random

import pytest
from support.crashes import nested
from support.verl import OLD_VERSIONS, VERSIONS, compose_config
from support.verl_logs import (
    CONFIG,
    MODEL,
    MODEL_PARAMETERS,
    MODEL_PATH,
    TRAINER,
    WARNINGS,
    WORKER,
    as_ray_prints,
    config_lines,
    mangled,
    model_lines,
    run_lines,
    step_line,
)

from rlvram.estimate.past_runs import RunReader, read_hydra_folder, read_log
from rlvram.estimate.predict import prepare_cases
from rlvram.frameworks.verl.log_reader import LoggedSettings
from rlvram.frameworks.verl.log_steps import Lengths, Step
from rlvram.frameworks.verl.settings.values import flattened
from rlvram.protocols.errors import InputError
from rlvram.shell.unknown import UNKNOWN

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
CLEAN = as_ray_prints(run_lines())
PLAIN = "".join(f"{text}\n" for _, text in run_lines())
OOM = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of {} GiB of"


def run_of(log, chunk_bytes=2**18):
    reader, content = RunReader(), log.encode()
    for start in range(0, len(content), chunk_bytes):
        reader.feed(content[start : start + chunk_bytes])
    return reader.run()


def advice_values(log):
    reader = LoggedSettings()
    reader.read(*[log.replace("\r", "\n").encode()] * 2)
    return reader.overrides()


def changed(**values):
    """CONFIG with other values, by keys that have __ for each dot."""
    return nested({key.replace("__", "."): value for key, value in values.items()}, CONFIG)


def command(*overrides):
    return f"+ python3 -m verl.trainer.main_ppo {' '.join(overrides)}\n"


@pytest.fixture
def case_of(tmp_path):
    def read(log, *overrides):
        (tmp_path / "run.log").write_text(log)
        [case], _ = prepare_cases(tmp_path / "run.log", overrides=overrides)
        return case

    return read


def test_a_clean_log_gives_settings_model_and_steps():
    run = run_of(CLEAN)
    assert run.config == CONFIG
    assert run.models[MODEL_PATH].parameter_count == MODEL_PARAMETERS
    prompts = Lengths(120.5, 300, 0)
    assert run.steps == (
        Step(1, prompts, Lengths(609, 2048, 0.125)),
        Step(2, prompts, Lengths(1618.25, 2048, 0.125)),
    )
    assert run.tokens["mean_response_tokens"] == 1618.2


@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_a_log_reads_alike_wherever_its_breaks_fall(first_seed):
    wanted = run_of(CLEAN), advice_values(CLEAN)
    for seed in range(first_seed, first_seed + 25):
        random = Random(seed)
        log = mangled(run_lines(), random)
        assert (run_of(log, random.choice([997, 2**18])), advice_values(log)) == wanted, seed


def test_ray_may_cut_a_config_at_every_place():
    lines, wanted = config_lines(), run_of(as_ray_prints(config_lines()))
    for cut in range(max(len(text) for _, text in lines)):
        halves = [(process, half) for process, text in lines for half in (text[:cut], text[cut:])]
        assert run_of(as_ray_prints(halves)) == wanted, cut
    letters = [(process, letter) for process, text in lines for letter in text]
    assert run_of(as_ray_prints(letters)) == wanted


@pytest.mark.verl
@pytest.mark.parametrize("version", [*OLD_VERSIONS, *VERSIONS])
def test_each_releases_own_config_reads_alike(version):
    from omegaconf import OmegaConf

    config = OmegaConf.to_container(compose_config(version, []), resolve=True)
    run = run_of(mangled(config_lines(config), Random(version)))
    assert (run.config, run.notes) == (config, ())


@pytest.mark.parametrize(
    "log",
    [
        PLAIN,
        CLEAN.replace(" ", "\xa0"),
        re.sub(" +", " ", CLEAN),
        re.sub(" +$", "", CLEAN.replace("{'actor': ", f"\n({TRAINER}) {{'actor': "), flags=re.M),
        "".join(
            f" 0: {line}\n12: {line.replace('4', '7')[1:]}\n" for line in PLAIN.splitlines()[:-2]
        )
        + "".join(f" 0: {line}\n" for line in PLAIN.splitlines()[-2:]),
        "".join(f"trainer-1  | 09:{at}:07 {line}\n" for at, line in enumerate(PLAIN.splitlines())),
        "".join(
            f"{line}{WARNINGS[2]}\n" if "," in line[-1] else f"{line}\n"
            for line in PLAIN.splitlines()
        ),
        CLEAN.replace(TRAINER, "pid=410", 5),
        CLEAN + as_ray_prints([(WORKER, f"{config_lines()[0][1]} [repeated 7x across cluster]")]),
        CLEAN + command(f"{ROLLOUT}.n=4", f"actor_rollout_ref.model.path={MODEL_PATH}"),
    ],
    ids=[
        *(
            "a worker's own file",
            "from a web page",
            "without indents",
            "trimmed",
            "two tasks of srun",
        ),
        *("a container's name and time", "glued without a mark", "named late", "Ray's summary"),
        "standard error last",
    ],
)
def test_other_forms_of_a_log_read_alike(log):
    assert run_of(log) == run_of(CLEAN)


def test_a_long_text_that_pprint_wraps_is_read():
    config = changed(actor_rollout_ref__model__template="{% if a, b %}'it' said \"}\"\n" * 12)
    assert run_of(as_ray_prints(config_lines(config))).config == config


@pytest.mark.lengthy
def test_damage_loses_values_and_never_changes_one():
    """Output without a mark lands inside lines, or the log ends early."""
    true = flattened(CONFIG)
    deciding = [key for key in true if re.search(r"offload|size|length|\.n$|_rank|nodes?$", key)]
    for seed in range(300):
        random, log = Random(seed), (CLEAN, PLAIN)[seed % 2]
        at = random.randrange(log.index("'checkpoint'"), log.index("Model config"))
        harm = random.choice([*(f"{warning}\n" for warning in WARNINGS), f"\r{WARNINGS[-1]}"])
        run = run_of(log[:at] if seed % 5 == 0 else log[:at] + harm + log[at : log.index("Model")])
        read = flattened(run.config) if run.config else dict.fromkeys(true, UNKNOWN)
        for key, text in true.items():
            assert key not in read or UNKNOWN in read[key] or read[key] == text, (seed, key)
        assert not [key for key in deciding if key not in read], seed


def test_a_lost_value_is_asked_for_or_taken_from_the_command(case_of):
    log = CLEAN.replace("'lora_rank': 32,", f"'lora_rank': 3{WARNINGS[2]}\n2,")
    key = "actor_rollout_ref.model.lora_rank"
    with pytest.raises(InputError, match=f"cannot be read from the log.*add {key}=VALUE"):
        case_of(log)
    assert case_of(log, f"{key}=32").row == case_of(command(f"{key}=32") + log).row
    assert case_of(log, f"{key}=32").row == case_of(CLEAN).row
    assert advice_values(log.replace("'n': 4", "'n': 4x"))[f"{ACTOR}.strategy"] == "fsdp2"


@pytest.mark.parametrize(
    ("line", "lost"),
    [
        ("'fsdp_config'", f"{ACTOR}.fsdp_config.param_offload"),
        ("'use_kl_loss'", f"{ACTOR}.use_kl_loss"),
    ],
    ids=["that opens a section", "that closes one"],
)
def test_a_missing_line_does_not_move_the_keys_after_it(line, lost):
    read = flattened(run_of(as_ray_prints(x for x in run_lines() if line not in x[1])).config)
    assert UNKNOWN in read[lost]
    assert (read[f"{ACTOR}.ppo_mini_batch_size"], read[f"{ROLLOUT}.n"]) == ("64", "4")


def test_a_damaged_line_that_closes_a_section_does_not_move_the_next_one():
    log = PLAIN.replace("'use_kl_loss':", f"'use_kl_loss':{WARNINGS[1]}\n")
    assert run_of(log).config["actor_rollout_ref"]["model"] == CONFIG["actor_rollout_ref"]["model"]


def test_a_gap_in_the_critics_keys_matters_only_with_a_critic():
    section = {"optimizer_offload": True, "param_offload": True, "wrap_policy": {"least": 0}}
    for estimator in ("gae", "grpo"):
        config = changed(algorithm__adv_estimator=estimator, critic__fsdp=section, critic__z=0)
        lines = [x for x in config_lines(config) if "'critic'" not in x[1]]
        run = run_of(as_ray_prints(lines))
        assert ("critic.fsdp.param_offload" in flattened(run.config)) == (estimator == "gae")
        assert "damaged" in run.notes[0]


def test_a_full_config_without_a_key_of_every_release_has_lost_it():
    lines = config_lines(changed(extra={f"key_{number}": number for number in range(90)}))
    run = run_of(as_ray_prints(x for x in lines if "'max_response_length'" not in x[1]))
    assert UNKNOWN in run.config["data"]["max_response_length"]


def test_a_config_that_is_cut_short_is_completed_only_by_the_command(case_of):
    cut = CLEAN[: CLEAN.index("'algorithm'")] + "\n"
    with pytest.raises(InputError, match="only in part"):
        case_of(cut)
    assert advice_values(cut)["data.max_response_length"] == "unknown"
    rest = command("algorithm.adv_estimator=grpo", "data.max_response_length=2048")
    case = case_of(rest + cut + as_ray_prints(model_lines()))
    assert (case.row.max_response_length, case.row.lora_rank, case.row.rollout_n) == (2048, 32, 4)
    assert any("cut short" in note for note in case.stack.notes)
    late = CLEAN[: CLEAN.index("'nnodes': 1") + len("'nnodes': 1")]
    with pytest.raises(InputError, match=r"add trainer\.nnodes=VALUE"):
        case_of(late)


def test_only_the_last_run_in_a_file_counts():
    first = f"{CLEAN}{OOM.format(23.55)}\n"
    lines = run_lines(
        changed(actor_rollout_ref__rollout__n=8), MODEL | {"hidden_size": 768}, [50.0]
    )
    second = as_ray_prints(lines)
    assert run_of(first + second) == run_of(second)
    assert run_of(first[:900] + "\n" + second) == run_of(second)
    for early_end in (
        command(f"{ROLLOUT}.n=8"),
        f"Error executing job with overrides: ['{ROLLOUT}.n=8']\n",
    ):
        run = run_of(first + early_end)
        assert (run.config, run.arguments) == (None, [f"{ROLLOUT}.n=8"])
        assert (run.steps, run.gpu_total_mib) == ((), None)


def test_a_figure_that_may_be_cut_is_not_read():
    line = step_line(1, 1618.25)
    cut = line[: line.index("18.25")]
    for log in (cut, f"{cut}{WARNINGS[0]}\n18.25\n", f"{cut}{WARNINGS[2]}\n"):
        assert run_of(log).steps == ()
    assert run_of(line.replace("18.25", f"\r{WARNINGS[-1]}18.25")).steps == run_of(line).steps


@pytest.mark.parametrize(
    ("line", "total_mib"),
    [
        (OOM.format(79.11), 81009),
        (OOM.format(39.49).replace("capacity", "capacty"), 40438),
        ("Tried to allocate 2.00 GiB (GPU 0; 23.69 GiB total capacity; 9 GiB already", 24259),
        (
            "After wake_up, memory reserved (GB): 1.0, device memory used/total (GB): 3.1/44.53",
            45599,
        ),
        ("Before init, device memory used/total (GB): 0.00/0.00", None),
        ("Free memory on device cuda:0 (46.12/79.18 GiB) on startup is less", 81080),
        ("the current vLLM instance can use total_gpu_memory (139.81GiB) x", 143165),
        (f"{OOM.format(79.11)}\n{OOM.format(39.49)}", 40438),
        ("perf/max_memory_reserved_gb:93.5", None),
    ],
)
def test_the_cards_size_is_read(line, total_mib):
    assert run_of(f"{CLEAN}{line}\n").gpu_total_mib == total_mib


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("|   0  NVIDIA H100 80GB HBM3     On  | 0000:18", "gpu_name", "NVIDIA H100 80GB HBM3"),
        ("|   0  NVIDIA A100-SXM...  On   | 0000:07", "gpu_name", None),
        ("GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-1)", "gpu_name", "NVIDIA A100-SXM4-80GB"),
        ("GPU 0: NVIDIA L4 (UUID: GPU-1)\nGPU 1: NVIDIA A40 (UUID: GPU-2)", "gpu_name", None),
        ("verl                 0.4.1.dev0   /src/verl", "verl_version", "0.4.1.dev0"),
        ("{'GPU': 8.0, 'accelerator_type:A100': 1.0}", "gpu_name", "A100"),
        ("verl version: 0.5.0", "verl_version", "0.5.0"),
        ("Try pip install verl==0.5.0", "verl_version", None),
        ("vllm==0.8.5.post1", "vllm_version", "0.8.5.post1"),
    ],
)
def test_what_a_script_prints_before_the_run_is_read(line, field, value):
    assert getattr(run_of(f"{line}\n{command()}{CLEAN}"), field) == value


def test_the_engine_names_its_release_and_its_card():
    run = run_of(
        f"vllm==0.9.0\n{CLEAN}Initializing a V1 LLM engine (v0.8.5.post1) with config: model\n"
        "Config file not found at configs/E=128,N=768,device_name=NVIDIA_H20.json\n"
    )
    assert (run.vllm_version, run.gpu_name) == ("0.8.5.post1", "NVIDIA H20")


def size_line(name, size):
    return as_ray_prints([(WORKER, f"{name} contains {size} parameters")])


def test_a_models_config_that_misses_the_printed_count_is_not_used():
    count = size_line("Qwen2ForCausalLM", "1.54B")
    assert MODEL_PATH in run_of(CLEAN + count).models
    run = run_of(as_ray_prints(x for x in run_lines() if "tie_word" not in x[1]) + count)
    assert not run.models
    assert "is not used" in run.notes[0]


def test_the_critic_and_the_reward_model_do_not_get_the_actors_sizes():
    config = changed(critic__model__path="/opt/critic", reward_model__model__path="/opt/judge")
    log = as_ray_prints(run_lines(config))
    for size, paths in (("494.03M", {MODEL_PATH}), ("1.54B", {MODEL_PATH, "/opt/critic"})):
        assert set(run_of(log + size_line("Qwen2ForTokenClassification", size)).models) == paths
    judge = MODEL | {"architectures": ["Qwen2ForSequenceClassification"], "num_hidden_layers": 4}
    models = run_of(log + as_ray_prints(model_lines(judge))).models
    assert {path: each.num_hidden_layers for path, each in models.items()} == {
        MODEL_PATH: 28,
        "/opt/judge": 4,
    }


def test_a_reference_of_its_own_is_not_taken_for_the_actor():
    lines = config_lines(changed(actor_rollout_ref__ref__model__path="/opt/teacher"))
    lines += model_lines(MODEL | {"num_hidden_layers": 48})
    assert not run_of(as_ray_prints(lines)).models
    lines += model_lines(MODEL | {"_name_or_path": MODEL_PATH})
    assert run_of(as_ray_prints(lines)).models[MODEL_PATH].num_hidden_layers == 28


def test_a_measured_model_is_known_by_its_folder_and_its_count():
    path = "/hub/models--Qwen--Qwen2.5-7B-Instruct/snapshots/a09a354"
    log = as_ray_prints(config_lines(changed(actor_rollout_ref__model__path=path)))
    model = run_of(log + size_line("Qwen2ForCausalLM", "7.62B")).models[path]
    assert model.model_id == "Qwen/Qwen2.5-7B-Instruct"
    assert not run_of(log + size_line("Qwen2ForCausalLM", "1.54B")).models


def test_hydras_folder_takes_the_rest_from_a_log_without_settings(tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra/config.yaml").write_text(
        json.dumps(changed(actor_rollout_ref__actor__optim={}))
    )
    (tmp_path / "output.log").write_text(CLEAN[CLEAN.index("Model config") - 30 :])
    run = read_hydra_folder(tmp_path)
    assert (run.steps, run.models) == (run_of(CLEAN).steps, run_of(CLEAN).models)
    with pytest.raises(InputError, match="shows no settings"):
        read_log(tmp_path / "output.log")


def test_predict_uses_the_logs_model_card_and_lengths(case_of):
    case = case_of(f"{mangled(run_lines(), Random(1))}\n{OOM.format(23.55)}\n")
    assert (case.model.parameter_count, case.row.mean_response_tokens) == (MODEL_PARAMETERS, 1618.2)
    assert 24_000 < case.capacity_mib < 24_600


def test_a_config_that_nests_without_end_is_not_read():
    assert run_of("{'actor_rollout_ref': " + "{'a': " * 1500 + "1,\n").config is None


def test_a_long_log_needs_little_memory():
    reader = RunReader()
    reader.feed(CLEAN[:900].encode())  # a config that never ends, and then one endless line
    chatter = as_ray_prints([(WORKER, "a sample " * 40)] * 500).encode()
    tracemalloc.start()
    for chunk in (*[chatter] * 10, *[b"x" * 2**18] * 150):
        reader.feed(chunk)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * 2**20


def test_a_bar_of_the_datasets_library_inside_a_line_changes_nothing():
    bar = "\rFilter (num_proc=1):  40%|####      | 3000/7473 [00:01<00:01, 2800.1 examples/s]"
    for line in ("max_response_length': 20", '"hidden_s'):
        assert line in CLEAN
        assert run_of(CLEAN.replace(line, line + bar)) == run_of(CLEAN)
