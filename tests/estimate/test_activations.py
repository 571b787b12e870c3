"""Each activation term against torch's allocator, on tiny real tensors. `-s` prints each error.

test_whole_steps.py holds their sum with FSDP's buffers to torch, at real sizes.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import pytest
from support.verl import NEWEST, verl_folder

from rlvram.estimate.memory.activations import PassOptions, forward_activations, update_activations
from rlvram.estimate.metadata.from_checkpoint import find_metadata

pytestmark = pytest.mark.xdist_group("activations")  # one worker, so that the passes run once

# With so few words the layers set the peak, and with many the logits do.
LAYERS = {
    "model_type": "qwen2",
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 16,
    "pad_token_id": 0,
}
LOGITS = LAYERS | {"num_hidden_layers": 1, "vocab_size": 4096}
NARROW = LOGITS | {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "vocab_size": 512}
EXPERTS = LAYERS | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 24,
}
NO_CHECKPOINTS = {"gradient_checkpointing": False}
OFFLOAD = {"activation_offload": True}
EAGER = {"compiled_entropy": False}
PADDED = EAGER | {"padded": True, "temperature_division": "in_place"}
CUT = PADDED | {"response_share": 0.75}


class Pass(NamedTuple):
    config: dict
    options: dict
    kind: str = "update"  # or "log-probabilities", or "entropy" with them
    tokens: int = 384
    tolerance: float = 0.05


PASSES = {
    "logits": Pass(LOGITS, {}),
    # LoRA freezes the head, whose gradient is no activation.
    "temperature 1": Pass(LOGITS, {"temperature_division": "none", "lora": True}),
    "temperature in place": Pass(LOGITS, {"temperature_division": "in_place"}),
    "no flash-attn": Pass(LOGITS, {"flash_cross_entropy": False}),
    "capped logits": Pass(LOGITS | {"model_type": "gemma2"}, {}),
    "scaled logits": Pass(LOGITS | {"model_type": "granite"}, {"temperature_division": "none"}),
    "entropy in the loss": Pass(LOGITS, {"entropy_in_loss": True}),
    "eager entropy in the loss": Pass(LOGITS, {"entropy_in_loss": True} | EAGER),
    "chunked entropy in the loss": Pass(
        NARROW, {"entropy_in_loss": True, "entropy_chunking": True} | EAGER, tokens=4096
    ),
    "fused kernels": Pass(LOGITS, {"fused_kernels": True}, tokens=1024),
    "fused kernels with entropy": Pass(
        LOGITS, {"fused_kernels": True, "entropy_in_loss": True} | EAGER, tokens=1024
    ),
    "padded": Pass(LOGITS, PADDED),
    "padded, with entropy": Pass(LOGITS, PADDED | {"entropy_in_loss": True}),
    "responses cut out": Pass(LOGITS, CUT),
    "responses cut out, with entropy": Pass(LOGITS, CUT | {"entropy_in_loss": True}),
    "checkpointing": Pass(LAYERS, {}),
    "checkpointing with LoRA": Pass(LAYERS, {"lora": True}),
    "no checkpointing": Pass(LAYERS, NO_CHECKPOINTS),
    "no checkpointing with LoRA": Pass(LAYERS, NO_CHECKPOINTS | {"lora": True}),
    "norms of heads": Pass(LAYERS | {"model_type": "qwen3"}, NO_CHECKPOINTS),
    "fused projections": Pass(LAYERS | {"model_type": "phi3"}, NO_CHECKPOINTS),
    "four norms": Pass(LAYERS | {"model_type": "gemma2"}, NO_CHECKPOINTS, tolerance=0.1),
    "value head": Pass(LAYERS | {"vocab_size": 4096}, {"value_head": True}),
    "experts": Pass(EXPERTS, {}, tolerance=0.1),
    "experts, no checkpointing": Pass(EXPERTS, NO_CHECKPOINTS, tolerance=0.1),
    # Offload needs FSDP, whose gathered weights are small only beside many tokens.
    "offload": Pass(LAYERS | {"num_hidden_layers": 8}, OFFLOAD, tokens=3072, tolerance=0.1),
    "offload, no checkpointing": Pass(LAYERS, NO_CHECKPOINTS | OFFLOAD, tokens=3072),
    "inference: logits": Pass(LOGITS, {}, "log-probabilities"),
    "inference: temperature 1": Pass(LOGITS, {"temperature_division": "none"}, "log-probabilities"),
    "inference: entropy": Pass(LOGITS, {}, "entropy"),
    "inference: eager entropy": Pass(LOGITS, EAGER, "entropy"),
    "inference: chunked entropy": Pass(NARROW, {"entropy_chunking": True} | EAGER, "entropy", 4096),
    "inference: fused kernels": Pass(LOGITS, {"fused_kernels": True} | EAGER, "entropy", 1024),
    "inference: padded": Pass(LOGITS, PADDED, "log-probabilities"),
    "inference: padded, with entropy": Pass(LOGITS, PADDED, "entropy"),
    "inference: responses cut out": Pass(LOGITS, CUT, "log-probabilities"),
    "inference: responses cut out, with entropy": Pass(LOGITS, CUT, "entropy"),
    "inference: values": Pass(LAYERS, {"value_head": True}, "log-probabilities"),
    "inference: LoRA": Pass(LAYERS, {"lora": True}, "log-probabilities"),
    "inference: fused projections": Pass(LAYERS | {"model_type": "phi3"}, {}, "log-probabilities"),
    "inference: experts": Pass(EXPERTS, {}, "log-probabilities", tolerance=0.1),
}


@pytest.fixture(scope="module")
def accounted_peaks(tmp_path_factory):
    pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("accounting")

    def case(each):
        strategy = "fsdp" if "gradient_checkpointing" in each.options else "fsdp2"  # both are tried
        sharding = {"strategy": strategy, "gpus": 2} if "activation_offload" in each.options else {}
        return sharding | {
            "config": each.config,
            "options": asdict(PassOptions(**each.options)),
            "tokens": each.tokens,
            "training": each.kind == "update",
            "with_entropy": each.kind == "entropy",
        }

    passes, peaks = folder / "passes.json", folder / "peaks.json"
    passes.write_text(json.dumps([*map(case, PASSES.values())]))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [verl_folder(NEWEST), Path(__file__).parents[1]])),
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"),
    }
    command = [sys.executable, "-m", "support.torch_accounting", passes, peaks]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(PASSES, json.loads(peaks.read_text()), strict=True))


def formula(each, folder):
    (folder / "config.json").write_text(json.dumps(each.config))
    model, options = find_metadata(str(folder)), PassOptions(**each.options)
    if each.kind == "update":
        return max(update_activations(model, options, each.tokens))
    return max(forward_activations(model, options, each.tokens, each.kind == "entropy"))


@pytest.mark.verl
def test_every_term_is_near_torchs_own_accounting(accounted_peaks, tmp_path):
    errors = {name: formula(PASSES[name], tmp_path) / accounted_peaks[name] - 1 for name in PASSES}
    print(*(f"{name}: {error:+.1%}" for name, error in errors.items()), sep="\n")
    assert {name: off for name, off in errors.items() if abs(off) > PASSES[name].tolerance} == {}
