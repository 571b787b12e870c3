import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.verl import write_model

from rlvram.estimate.calibration.estimator import Estimator
from rlvram.estimate.calibration.measurements import (
    DATA,
    published_measurement,
    published_measurements,
)
from rlvram.estimate.memory.case import Case
from rlvram.estimate.memory.load_holes import load_holes_mib
from rlvram.estimate.metadata import token_counts
from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.estimate.observations import calibrated_estimator, published_without
from rlvram.estimate.predict import predict
from rlvram.frameworks.verl.stack import Stack
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.planning.load import load_plan

QWEN_3B, QWEN_7B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
GRANITE, PHI = "ibm-granite/granite-3.3-2b-instruct", "microsoft/Phi-4-mini-instruct"
HEADER = "configuration_id,model_id,gpu_count,actor_micro_batch,vllm_gpu_memory_utilization\n"

estimator = cache(calibrated_estimator)


def case(model=QWEN_3B, **columns):
    row = Configuration(**{"configuration_id": "c", "model_id": model, "gpu_count": 2, **columns})
    return Case(row, known_models()[model], Stack())


def one(model=QWEN_3B, **columns):
    return estimator().predict(case(model, **columns))


def test_every_host_capacity_configuration_has_a_published_row():
    rows = load_plan("host_capacity").configurations.values()
    states = [published_measurement(row).state for row in rows]
    assert sorted(states) == ["above_margin"] * 2 + ["memory_failure"] * 3 + ["within_margin"]
    assert len(published_measurements()) == 198


@pytest.mark.parametrize("table", ["transfer", "later"])
def test_the_bound_holds_on_every_published_row(cli, table):
    truth = {each.configuration.configuration_id: each for each in published_measurements()}
    for prediction in cli("predict", DATA / f"{table}_configurations.csv"):
        measured = truth[prediction["configuration_id"]]
        assert prediction["retrospective"]
        assert prediction["upper_mib"] > (measured.peak_mib or 38912)
        assert prediction["verdict"] != ("no" if measured.state == "within_margin" else "fits")


def test_the_replayed_holes_explain_the_published_free_memory():
    """vLLM found 25.74 of 39.52 GiB free, where tied models leave the shard plus 1,650 MiB."""
    model = known_models()[QWEN_7B]
    shard = (model.parameter_count + model.adapter_elements(64)) * 4 / 4 / 2**20
    unexplained = (39.52 - 25.74) * 1024 - shard - 1650
    assert load_holes_mib(model, 4, 4) == pytest.approx(unexplained, rel=0.05)


@pytest.mark.parametrize(
    ("model", "workload", "published_mib"),
    [
        (GRANITE, "gsm8k", 13305),
        (GRANITE, "longer_prompt_code", 17411),
        (QWEN_3B, "gsm8k", 16667),
        (QWEN_3B, "longer_prompt_code", 25803),
        (PHI, "gsm8k", 20289),
        (PHI, "longer_prompt_code", 34960),
    ],
)
def test_the_actor_stage_is_near_its_published_peak(model, workload, published_mib):
    stages = one(model, workload_id=workload, actor_micro_batch=16).stages
    assert stages["actor_update"] == pytest.approx(published_mib, rel=0.1)


def test_with_offload_the_weight_sync_is_a_floor():
    low, high = (
        one(QWEN_7B, gpu_count=4, parameter_offload=True, vllm_gpu_memory_utilization=share)
        for share in (0.47, 0.68)
    )
    assert (low.binding_stage, low.verdict) == ("weight_sync", "fits")
    assert low.peak_mib == high.peak_mib == pytest.approx(32400, abs=200)
    on_two = one(QWEN_7B, parameter_offload=True, vllm_gpu_memory_utilization=0.5)
    assert (on_two.binding_stage, on_two.verdict) == ("weight_sync", "no")


def test_an_unreleased_cache_stays_under_the_actor():
    kept, freed = one(free_cache_engine=False), one()
    added = kept.stages["actor_update"] - freed.stages["actor_update"]
    assert added == pytest.approx(0.6 * 40468, rel=0.05)


def test_a_budget_too_small_for_the_kv_cache_fails_with_the_opposite_advice():
    small = one(QWEN_7B, gpu_count=4, parameter_offload=True, vllm_gpu_memory_utilization=0.3)
    assert (small.predicted_state, small.verdict) == ("memory_failure", "no")
    assert small.binding_stage == "initializing"
    assert "Raise vllm_gpu_memory_utilization to 0.4" in small.notes[0]


def test_real_lengths_matter_and_unknown_ones_widen_the_bound():
    short, long = (one(mean_response_tokens=n, actor_micro_batch=16) for n in (200, 2000))
    assert (short.verdict, long.binding_stage) == ("fits", "actor_update")
    unknown = one(workload_id="own", actor_micro_batch=16)
    assert unknown.verdict == "measure"
    assert any("lengths are unknown" in note for note in unknown.notes)


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"rollout_tp_size": 2}, "tensor parallel size 2"),
        ({"lora_rank": 16}, "LoRA rank 16"),
        ({"gpu_count": 8}, "8 GPUs"),
        ({"accelerator": "NVIDIA L40S", "device_capacity_mib": 46068}, "L40S"),
    ],
)
def test_what_was_never_measured_is_named_and_widens_the_bound(columns, named):
    inside, outside = one(GRANITE), one(GRANITE, **columns)
    assert inside.outside == []
    assert named in outside.outside[0]
    assert outside.upper_mib - outside.peak_mib > inside.upper_mib - inside.peak_mib + 50


def test_a_much_larger_model_and_another_stack_are_named():
    assert "8B" in Estimator(published_without(QWEN_7B)).predict(case(QWEN_7B)).outside[0]
    [prediction] = predict(model=QWEN_3B, gpus=2, verl_version="0.9.1", vllm_version="0.24.0")
    assert prediction.outside == ["vLLM 0.24.0"]


@given(
    model=st.sampled_from(sorted(known_models())),
    columns=st.fixed_dictionaries(
        {
            "gpu_count": st.sampled_from([1, 2, 4, 8]),
            "parameter_offload": st.booleans(),
            "free_cache_engine": st.booleans(),
            "max_num_seqs": st.sampled_from([16, 64, 256]),
        }
    ),
    share=st.floats(0.05, 0.9),
    micro_batch=st.integers(1, 32),
)
def test_more_never_needs_less_and_fits_means_within_the_bound(model, columns, share, micro_batch):
    less, more = (
        one(model, vllm_gpu_memory_utilization=u, actor_micro_batch=size, **columns)
        for u, size in ((share, micro_batch), (share + 0.1, 2 * micro_batch))
    )
    assert less.peak_mib == max(less.stages.values()) <= more.peak_mib < more.upper_mib
    if less.verdict == "fits":
        assert less.upper_mib <= less.margin_limit_mib
        assert less.predicted_state == "within_margin"


def test_a_model_is_predicted_from_its_metadata_alone(cli, tmp_path):
    metadata, table = tmp_path / "models.json", tmp_path / "table.csv"
    renamed = cli("model", PHI) | {"model_id": "lab/new", "scope": "ignored"}
    metadata.write_text(json.dumps({"lab/new": renamed}))
    table.write_text(HEADER + "a,lab/new,2,8,0.6\nb,lab/new,2,16,0.85\n")
    fitting, failing = cli("predict", table, "--model-metadata", metadata)
    assert (fitting["verdict"], fitting["retrospective"]) == ("fits", False)
    assert fitting["peak_mib"] == pytest.approx(35538, abs=400)
    assert (failing["verdict"], failing["binding_stage"]) == ("no", "initializing")


def test_a_spreadsheet_table_reads_like_a_clean_one(cli, tmp_path):
    clean, saved = tmp_path / "clean.csv", tmp_path / "saved.csv"
    clean.write_text(HEADER + f"a,{PHI},2,8,0.65\n")
    text = f"My grid\r\n{HEADER.replace(',', ';').upper()}a; {PHI};2;8;0,65\r\n;;;;\r\n"
    saved.write_text(text, encoding="utf-16")
    assert cli("predict", saved) == cli("predict", clean)


def test_a_blank_setting_is_refused(cli, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text(HEADER.strip() + f",parameter_offload\na,{PHI},2,8,0.6,\n")
    assert "line 2, parameter_offload: is blank" in cli("predict", table, exit_code=2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--utilization", "60"], "less than or equal to 1"),
        (["--tensor-parallel", "4"], "must divide"),
        (["--accelerator", "H999"], "whose memory is unknown"),
        (["--capacity-mib", "80"], "give it in MiB"),
        (["--limit-mib", "50000"], "above its capacity"),
        (["--response-tokens", "900", "--max-response-length", "512"], "above their cap"),
        (["actor_rollout_ref.actor.strategy=megatron"], "Megatron"),
        (["actor_rollout_ref.actor.ulysses_sequence_parallel_size=3"], "must divide"),
        (["actor_rollout_ref.rollout.gpu_memory_utilisation=0.9"], "did you mean"),
        (["absent.csv"], "cannot be read"),
        (["quickstart"], "only verl is modelled"),
    ],
)
def test_bad_or_unmodelled_input_is_refused(cli, arguments, expected):
    assert expected in cli("predict", "--model", QWEN_3B, "--gpus", 2, *arguments, exit_code=2)


def test_the_text_has_a_bar_for_each_stage_and_fits_80_columns(cli):
    options = ("--model", QWEN_7B, "--gpus", 4, "--offload", "--verbose")
    lines = cli("predict", *options, text=True).splitlines()
    assert [line.split()[0] for line in lines if line.endswith("binds")] == ["weight_sync"]
    assert sum(" MiB" in line and "|" in line[1:] for line in lines) == 6
    assert any("GiB of host memory" in line for line in lines)
    assert max(map(len, lines + cli("predict", "host_capacity", text=True).splitlines())) <= 80


def test_prompt_lengths_come_from_parquet(cli, tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pytest.importorskip("transformers")
    folder = write_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    sizes = known_models()[QWEN_3B].model_dump(exclude_none=True) | {"model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(sizes))
    prompts = [[{"role": "user", "content": "word " * words}] for words in (298, 498, 5000)]
    parquet.write_table(arrow.table({"prompt": prompts}), tmp_path / "train.parquet")
    options = ("predict", "--model", folder, "--gpus", 2, "--workload", "own")
    counted = cli(*options, "--data", tmp_path / "train.parquet")
    assert counted == cli(*options, "--prompt-tokens", 400) != cli(*options)
    by_length = [prompts[0]] * 4 + [prompts[1]] * 4
    parquet.write_table(arrow.table({"prompt": by_length}), tmp_path / "sorted.parquet")
    monkeypatch.setattr(token_counts, "SAMPLED_ROWS", 2)
    lengths = token_counts.count_prompt_tokens(tmp_path / "sorted.parquet", str(folder), None)
    assert lengths == [300, 500]
    assert "not a parquet" in cli(*options, "--data", folder / "config.json", exit_code=2)
