"""Each family's metadata against the model that transformers builds."""

import json

import pytest

from rlvram.estimate.metadata.families import FAMILIES
from rlvram.estimate.metadata.from_checkpoint import find_metadata

pytestmark = pytest.mark.lengthy

torch = pytest.importorskip("torch")
transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

# transformers has no class for these; their language model is Qwen2.
REMOTE_CODE = {"minicpmo", "minicpmv"}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 211,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = EXPERTS | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
LATENT |= {"kv_lora_rank": 24, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}


def build(config):
    is_multimodal = hasattr(config, "vision_config")
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_config(config)


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def adapter_size(model):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
    return adapted.get_nb_trainable_parameters()[0]


def assert_parts_agree(metadata, model):
    decoder = model.get_decoder()
    root = [decoder.embed_tokens, decoder.norm, model.get_output_embeddings()]
    assert metadata.layer_elements == size(decoder.layers)
    assert metadata.root_elements == size(torch.nn.ModuleList(root))


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - REMOTE_CODE))
def test_a_config_alone_gives_the_sizes_of_the_real_model(tmp_path, model_type):
    """transformers' default config of a family is of the size of a published model."""
    extra = {"num_experts_per_tok": 6} if model_type == "deepseek_v2" else {}
    config = transformers.AutoConfig.for_model(model_type, **extra)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = build(config)
    metadata = find_metadata(str(tmp_path))

    assert_parts_agree(metadata, model)
    assert metadata.largest_transformer_layer_elements == max(map(size, model.get_decoder().layers))
    assert metadata.parameter_count == pytest.approx(size(model), rel=0.005)
    assert bool(metadata.assumed) == hasattr(config, "vision_config")
    tolerance = 0.03 if metadata.assumed else 0
    with torch.device("meta"):
        assert metadata.adapter_elements(64) == pytest.approx(adapter_size(model), rel=tolerance)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mixtral", TINY),
        ("qwen3_moe", TINY | EXPERTS | {"num_experts": 8, "mlp_only_layers": [1]}),
        ("qwen3_next", TINY | EXPERTS | LINEAR | {"num_experts": 8}),
        ("deepseek_v3", TINY | LATENT | {"first_k_dense_replace": 1, "q_lora_rank": None}),
        ("gpt_oss", TINY | {"num_local_experts": 8}),
        ("qwen2_5_vl", {"text_config": TINY, "vision_config": TOWER}),
        ("qwen3_5", {"text_config": TINY | LINEAR, "vision_config": TOWER}),
    ],
)
def test_headers_give_the_sizes_of_the_loaded_model(tmp_path, model_type, keys):
    model = build(transformers.AutoConfig.for_model(model_type, **keys))
    model.save_pretrained(tmp_path)
    metadata = find_metadata(str(tmp_path))

    assert (len(metadata.shard_header_sha256), metadata.assumed) == (1, [])
    assert_parts_agree(metadata, model)
    assert_parts_agree(find_metadata(str(tmp_path / "config.json")), model)
    assert metadata.parameter_count == size(model)
    largest = max(each.numel() for each in model.parameters())
    assert metadata.largest_weight_tensor_elements == largest
    assert metadata.adapter_elements(64) == adapter_size(model)


@pytest.mark.parametrize(("model_type", "keys"), [("qwen3", TINY), ("qwen3_5_text", TINY | LINEAR)])
def test_the_cache_is_as_large_as_the_real_models(tmp_path, model_type, keys):
    model, tokens = build(transformers.AutoConfig.for_model(model_type, **keys)), 5
    model.config.save_pretrained(tmp_path)
    layers = model(torch.ones(1, tokens, dtype=torch.long), use_cache=True).past_key_values.layers
    metadata = find_metadata(str(tmp_path))

    cached = [each.keys.numel() + each.values.numel() for each in layers if hasattr(each, "keys")]
    assert metadata.kv_elements_per_token() * tokens == sum(cached)
    # transformers keeps the convolution's newest input too, which vLLM does not.
    states = [
        each.recurrent_states.numel() + each.conv_states[..., 1:].numel()
        for each in layers
        if hasattr(each, "recurrent_states")
    ]
    assert metadata.state_elements_per_sequence == sum(states)


def test_latent_attention_caches_its_compressed_vector_on_every_gpu(tmp_path):
    model = build(transformers.AutoConfig.for_model("deepseek_v3", **TINY | LATENT))
    model.config.save_pretrained(tmp_path)
    compressed = sum(each.self_attn.kv_a_proj_with_mqa.out_features for each in model.model.layers)
    metadata = find_metadata(str(tmp_path))
    assert metadata.kv_elements_per_token() == metadata.kv_elements_per_token(tp=4) == compressed


def test_an_older_config_keeps_the_language_model_beside_its_tower(tmp_path):
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "spatial_merge_size": 2}
    for model_type in ("qwen2_5_vl", "minicpmo", "qwen2"):
        keys = {"vision_config": tower} if model_type != "qwen2" else {}
        (tmp_path / f"{model_type}.json").write_text(
            json.dumps(TINY | keys | {"model_type": model_type})
        )
    *multimodal, text = (
        find_metadata(str(tmp_path / f"{name}.json"))
        for name in ("qwen2_5_vl", "minicpmo", "qwen2")
    )
    for each in multimodal:
        assert each.encoder_elements > 0
        assert each.parameter_count - each.encoder_elements == text.parameter_count
