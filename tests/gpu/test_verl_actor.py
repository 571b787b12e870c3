"""verl's real actor against the estimate, on an idle GPU of 80 GB, with verl and flash-attn."""

import json
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.campaigns import rlvram_json
from support.real_gpu import QWEN_1_5B
from support.step_formulas import most_mib

from rlvram.estimate.memory.case import Case
from rlvram.estimate.memory.volumes import volumes
from rlvram.estimate.metadata.from_config import describe
from rlvram.estimate.metadata.model_metadata import ModelMetadata
from rlvram.estimate.observations import calibrated_estimator
from rlvram.frameworks.verl.stack import Stack
from rlvram.protocols.configuration import Configuration

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

QWEN_7B = QWEN_1_5B | {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}
MODELS = {"1.5B": QWEN_1_5B, "7B": QWEN_7B}


def verl_actor(**case):
    return [sys.executable, str(Path(__file__).with_name("verl_actor.py")), json.dumps(case)]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    if not (find_spec("verl") and find_spec("flash_attn")):
        pytest.skip("this needs verl 0.9.1 and flash-attn")

    @cache
    def written(size):
        folder = str(tmp_path_factory.mktemp("model"))
        subprocess.run(verl_actor(config=MODELS[size], folder=folder), check=True)
        return folder

    return written


@pytest.mark.parametrize(
    ("size", "lora_rank", "strategy", "tokens", "use_fused_kernels"),
    [
        ("1.5B", 64, "fsdp", 4096, False),
        ("1.5B", 64, "fsdp", 16384, False),
        ("1.5B", 64, "fsdp2", 16384, False),
        ("1.5B", 64, "fsdp", 16384, True),
        ("1.5B", 0, "fsdp", 16384, False),
        ("1.5B", 0, "fsdp2", 16384, False),
        ("7B", 64, "fsdp", 8192, False),
    ],
)
def test_verls_actor_takes_what_is_predicted(
    gpu,
    model_folder,
    tmp_path,
    size,
    lora_rank,
    strategy,
    tokens,
    use_fused_kernels,
):
    settings = {
        "lora_rank": lora_rank,
        "strategy": strategy,
        "use_fused_kernels": use_fused_kernels,
    }
    row = Configuration(
        configuration_id="actor",
        verl_version="0.9.1",
        gpu_count=1,
        train_batch_size=1,
        rollout_n=2,
        actor_micro_batch=1,
        rollout_logprob_micro_batch=1,
        ref_logprob_micro_batch=1,
        use_kl_loss=False,
        max_prompt_length=256,
        mean_prompt_tokens=256,
        max_response_length=tokens - 256,
        force_response_length=True,
        total_training_steps=2,
        device_capacity_mib=round(gpu["capacity_mib"]),
        **settings,
    )
    case = Case(
        row, ModelMetadata(model_id=size, **describe(MODELS[size], None, "config")), Stack()
    )
    actor = volumes(case).actor
    resting = actor.shard + actor.optimizer
    tensors_mib = {
        "actor_logprob": resting + most_mib(actor.forward),
        "actor_update": resting + most_mib(actor.update),
    }
    prediction = calibrated_estimator().predict(case)

    path = tmp_path / "figures.json"
    command = verl_actor(folder=model_folder(size), tokens=tokens, figures=str(path), **settings)
    peaks_mib = rlvram_json("measure", "--", *command)["stages"]
    allocated_mib = json.loads(path.read_text())
    print(f"{gpu['name']}, in MiB; predicted stages {prediction.stages}")
    for stage, mib in tensors_mib.items():
        print(f"{stage}: tensors {allocated_mib[stage]:,.0f}, formula {mib:,.0f}", end="; ")
        print(f"NVML {peaks_mib[stage]:,.0f}")
    assert allocated_mib == pytest.approx(tensors_mib, rel=0.1)
    # The predicted stage also holds a sleeping vLLM, so here it is an upper bound.
    assert peaks_mib["actor_update"] <= prediction.stages["actor_update"]
