"""`rlvram model` against checkpoints that transformers really wrote and loaded."""

import json

import pytest

from rlvram.estimate.metadata.model_metadata import known_models

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 211,
    "pad_token_id": 0,
}
COUNTS = [
    "floating_checkpoint_elements",
    "floating_checkpoint_bytes",
    "largest_transformer_layer_elements",
    "largest_weight_tensor_elements",
    "non_transformer_layer_elements",
    "all_linear_layer_adapter_elements",
    "tensor_count",
]
SHAPE_KEYS = [key for key in SIZES if key != "pad_token_id"] + ["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("granite", {"tie_word_embeddings": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
        ("phi3", {}),
        ("smollm3", {}),
        ("gemma", {}),
        ("gemma2", {}),
        ("gemma3_text", {}),
    ],
)
def test_headers_and_bare_config_agree_with_the_loaded_model(cli, tmp_path, model_type, extra):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **extra)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    from_headers, from_config = cli("model", tmp_path), cli("model", tmp_path / "config.json")

    assert len(from_headers["shard_header_sha256"]) > 1
    assert from_headers["parameter_count"] == model.num_parameters()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
    trainable, _ = adapted.get_nb_trainable_parameters()
    assert from_headers["all_linear_layer_adapter_elements"] == trainable
    assert [from_config[key] for key in COUNTS] == [from_headers[key] for key in COUNTS]


@pytest.mark.parametrize(
    ("model_id", "model_type"),
    [
        ("Qwen/Qwen2.5-3B-Instruct", "qwen2"),
        ("Qwen/Qwen2.5-7B-Instruct", "qwen2"),
        ("ibm-granite/granite-3.3-2b-instruct", "granite"),
        ("microsoft/Phi-4-mini-instruct", "phi3"),
    ],
)
def test_a_config_gives_the_published_counts(cli, tmp_path, model_id, model_type):
    published = cli("model", model_id)
    config = {key: published[key] for key in SHAPE_KEYS} | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    derived = cli("model", tmp_path)
    assert [derived[key] for key in COUNTS] == [published[key] for key in COUNTS]


def test_a_tied_head_that_is_stored_twice_counts_once():
    model = known_models()["Qwen/Qwen2.5-3B-Instruct"]
    keys = ("floating_checkpoint_elements", "non_transformer_layer_elements")
    twice = {key: getattr(model, key) + model.embedding_elements for key in keys}
    assert model.model_copy(update=twice).parameter_count == model.parameter_count


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "has no config.json"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"config.json": '{"model_type": "llama"}'}, "hidden_size: is missing"),
        ({"config.json": json.dumps(SIZES | {"model_type": "falcon"})}, "a config alone"),
        (
            {"config.json": json.dumps(SIZES), "model.safetensors": "version https://git-lfs"},
            "git lfs pull",
        ),
    ],
)
def test_a_broken_folder_is_refused(cli, tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert expected in cli("model", tmp_path, exit_code=2)


def test_experts_are_predicted_and_said_to_be_less_sure(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"num_local_experts": 8}))
    assert cli("model", tmp_path)["active_intermediate_size"] == 2 * SIZES["intermediate_size"]
    answer = cli("predict", "--model", tmp_path, "--gpus", 2, text=True)
    assert "a mixture of experts" in " ".join(answer.split())


def test_a_quantised_model_is_described_but_not_predicted(cli, tmp_path):
    quantised = SIZES | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(quantised))
    assert cli("model", tmp_path)["unmodelled"] == ["a quantised checkpoint"]
    assert "quantised" in cli("predict", "--model", tmp_path, "--gpus", 2, exit_code=2)


def test_metadata_from_the_first_release_gives_the_same_answer(cli, tmp_path):
    config = SIZES | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    today = cli("model", tmp_path)
    keys = [*COUNTS, *SHAPE_KEYS, "model_id", "model_type", "unmodelled", "parameter_count"]
    peaks = []
    for metadata in (today, {key: today[key] for key in keys}):
        (tmp_path / "saved.json").write_text(json.dumps(metadata))
        peaks.append(cli("predict", "--model-metadata", tmp_path / "saved.json", "--gpus", 2))
    assert peaks[0] == peaks[1]
