"""The lists of AMD GPUs, from verl's driver through Ray to its workers and rollout servers.

ROCm builds cannot be imported here, so the statements that read and write the lists are taken
from each library's source, and run in the order of a real start-up.
"""

import ast
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.verl import VERSIONS, verl_folder

from rlvram.launch.environment import PAYLOAD
from rlvram.launch.trainers.verl.base import amd_stack_problems

pytestmark = [pytest.mark.verl, pytest.mark.ray]  # vLLM is installed only for the tests with Ray
HIP, CUDA = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
START = """
import json, os, sys
from typing import *
from unittest.mock import Mock
ray = sys.modules["ray"] = Mock(init=lambda: None)
sys.modules["verl.utils.ray_utils"] = Mock(ray_noset_visible_devices=bool)
logger, env_bool = Mock(), lambda name, default: default
AcceleratorManager, HIP_VISIBLE_DEVICES_ENV_VAR = object, "HIP_VISIBLE_DEVICES"
NOSET_HIP_VISIBLE_DEVICES_ENV_VAR = ""
visible_devices_keyword = "CUDA_VISIBLE_DEVICES"
get_visible_devices_keyword = lambda: visible_devices_keyword
"""
LOAD_HOOK = """
from rlvram_patches import Patches
from rlvram_verl.rocm import let_servers_choose_gpus
let_servers_choose_gpus(Patches())
"""


def definition(path, name):
    nodes = ast.walk(ast.parse(path.read_text()))
    return ast.unparse(next(node for node in nodes if getattr(node, "name", "") == name))


@pytest.fixture(scope="module")
def import_vllm():
    found = list(Path(sys.prefix).glob("verl-cpu/lib/*/site-packages/vllm/platforms/rocm.py"))
    if not found:
        pytest.skip("vLLM is not installed")
    return definition(found[0], "_sync_hip_cuda_env_vars") + "\n_sync_hip_cuda_env_vars()"


def ray_gives(gpu):
    source = Path(find_spec("ray").origin).parent / "_private/accelerators/amd_gpu.py"
    manager = "AMDGPUAcceleratorManager"
    narrow = f"{manager}.set_current_process_visible_accelerator_ids([{gpu}])"
    return f"{definition(source, manager)}\n{narrow}"


def start_worker(version):
    source = verl_folder(version) / "verl/single_controller/base/worker.py"
    name = "_setup_env_cuda_visible_devices"
    return f"{definition(source, name)}\n{name}(None)"


def start_server(version, file, gpus):
    source = (verl_folder(version) / "verl/workers/rollout" / file).read_text()
    [line] = [x for x in source.splitlines() if x.endswith("] = cuda_visible_devices")]
    return f"cuda_visible_devices = {gpus!r}\n{line.strip()}"


def process(inherited, *steps):
    """The lists that a process has after these steps, or else its error."""
    lists = f"print(json.dumps({{k: os.environ[k] for k in {(HIP, CUDA)} if k in os.environ}}))"
    argv = [sys.executable, "-c", "\n".join([START, *steps, lists])]
    others = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name}
    variables = others | inherited | {"PYTHONPATH": str(PAYLOAD)}
    done = subprocess.run(argv, env=variables, capture_output=True, text=True, check=False)
    return json.loads(done.stdout) if done.stdout else done.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def of_ray(import_vllm):
    """What Ray's processes inherit from a driver that checked its LoRA rank with vLLM."""
    return process({HIP: "4,5,6,7"}, LOAD_HOOK, import_vllm, "ray.init()")


def test_without_the_hook_a_worker_of_a_lora_run_dies(import_vllm):
    inherited = process({HIP: "4,5,6,7"}, import_vllm)
    assert "inconsistant values" in process(inherited, ray_gives(5), start_worker(VERSIONS[-1]))


@pytest.mark.parametrize("version", ["0.4.1", "0.5.0", "0.6.1", "0.7.0", *VERSIONS])
def test_a_worker_of_a_lora_run_gets_its_own_gpu(of_ray, import_vllm, version):
    steps = ray_gives(5), import_vllm, LOAD_HOOK, start_worker(version), import_vllm
    assert process(of_ray, *steps) == {HIP: "5", CUDA: "5"}


@pytest.mark.parametrize(
    ("version", "file"),
    [
        *((version, "vllm_rollout/vllm_async_server.py") for version in VERSIONS),
        *((version, "sglang_rollout/async_sglang_server.py") for version in ("0.6.1", *VERSIONS)),
    ],
)
def test_a_rollout_server_gets_only_its_own_share(of_ray, import_vllm, version, file):
    steps = LOAD_HOOK, import_vllm, start_server(version, file, "6,7"), import_vllm
    assert process(of_ray, *steps) == {HIP: "6,7", CUDA: "6,7"}


@pytest.mark.parametrize(
    ("versions", "refused"),
    [
        ({"verl": "0.3.0.post1", "ray": "2.61.0"}, ["verl 0.3.0.post1"]),
        ({"verl": "0.4.1", "ray": "2.44.1"}, ["Ray 2.44.1"]),
        ({"verl": "0.4.1", "ray": "2.45.0"}, []),
        ({"ray": "2.10.0"}, []),
    ],
)
def test_releases_that_need_rocrs_list_are_refused(versions, refused):
    assert [problem.place for problem in amd_stack_problems(versions)] == refused
