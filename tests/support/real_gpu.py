"""The first real NVIDIA GPU, and the programs of tests/gpu/on_cuda.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlvram.monitors.devices.base import DeviceError
from rlvram.monitors.devices.nvidia import NvidiaSource
from rlvram.monitors.idle import IdleWatch

QWEN_1_5B = {
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def on_cuda(function, *arguments):
    script = Path(__file__).parents[1] / "gpu/on_cuda.py"
    return [sys.executable, str(script), function, *map(json.dumps, arguments)]


def cuda_uuids(**variables):
    said = subprocess.check_output(on_cuda("uuids"), env=os.environ | variables, timeout=120)
    return json.loads(said)


def idle_check(source, gpu, timeout_seconds=20):
    return IdleWatch(source, [gpu], 1024, 0).wait(timeout_seconds, lambda: False)


@pytest.fixture(scope="module")
def source():
    """NVML, limited to the GPUs that the user's CUDA_VISIBLE_DEVICES names."""
    with pytest.MonkeyPatch.context() as patch:
        if "RLVRAM_TESTS_GPUS" in os.environ:
            patch.setenv("CUDA_VISIBLE_DEVICES", os.environ["RLVRAM_TESTS_GPUS"])
        try:
            source = NvidiaSource()
            lack = "" if source.devices() else "none is visible."
        except DeviceError as error:
            lack = str(error)
        if not lack and not cuda_uuids():
            lack = "torch finds none. Install a CUDA build of torch."
        if lack:
            pytest.fail(f"These tests need an NVIDIA GPU, but {lack}", pytrace=False)
        yield source


@pytest.fixture
def gpu(source, monkeypatch):
    """The first GPU, idle, and the only one that the test's processes see."""
    gpu = source.devices()[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu["uuid"])
    if obstacle := idle_check(source, gpu)["obstacle"]:
        pytest.fail(f"These tests need an idle GPU, but {obstacle}", pytrace=False)
    return gpu
