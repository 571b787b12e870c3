"""Real verl without a GPU: its unpacked releases, a tiny model folder, and small protocols."""

import json
import os
import sys
from pathlib import Path

import pytest

from rlvram.launch.trainer import RunContext
from rlvram.launch.trainers.verl.trainer import VerlTrainer
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site

VERSIONS = ("0.7.1", "0.8.0", "0.9.1")
OLD_VERSIONS = ("0.1", "0.2", "0.3.0.post1", "0.4.1", "0.5.0", "0.6.1", "0.7.0")  # for scripts
NEWEST = VERSIONS[-1]
ON_CPU = Path(__file__).parents[1] / "verl_trainer" / "verl_on_cpu.py"


def verl_folder(version):
    folder = Path(sys.prefix) / "verl" / version
    if not folder.is_dir():
        pytest.skip(f"verl {version} is not unpacked at {folder}")
    return folder


def compose_config(version, overrides):
    """verl's own configuration, as Hydra composes it."""
    hydra = pytest.importorskip("hydra")
    folder = verl_folder(version) / "verl" / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", overrides)


def search_path(folder, version, stand_ins=("vllm", "flash_attn", "transfer_queue")):
    """A PYTHONPATH with real verl, and empty packages for those that exist only for GPUs."""
    for name in stand_ins:
        (folder / "stand-ins" / name).mkdir(parents=True, exist_ok=True)
        (folder / "stand-ins" / name / "__init__.py").touch()
    return os.pathsep.join([str(verl_folder(version)), str(folder / "stand-ins")])


def write_model(folder, words=2):
    """A model whose real tokenizer gives one token a word, and two more for the chat template."""
    tokenizers = pytest.importorskip("tokenizers")
    folder.mkdir(parents=True)
    vocabulary = {"?": 0, "</s>": 1} | {str(number): number for number in range(2, words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "chat_template": "{% for m in messages %}user {{ m.content }} {% endfor %}assistant",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "model.safetensors").touch()
    return folder


def write_protocol(folder, rows=({},), **keys):
    protocol = {
        "model": "Qwen/Qwen2.5-7B-Instruct",
        "design": "single",
        "evaluation_seeds": [7],
        "device_capacity_mib": 40960,
        "memory_margin_limit_mib": 38912,
        "allocation_gpus": 4,
        "resource_cap": {
            "wall_minutes_per_allocation": 30,
            "payload_timeout_seconds": 300,
            "maximum_reserved_gpu_hours": 100,
        },
        "configurations": [{"configuration_id": f"c{i}", **row} for i, row in enumerate(rows)],
        **keys,
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "protocol.json"
    path.write_text(json.dumps(protocol))
    return path


def make_trainer(folder, rows=({},), site=None, **keys):
    site = {"data_root": str(folder / "root"), "model_cache": str(folder / "hub"), **(site or {})}
    return VerlTrainer(load_plan(write_protocol(folder, rows, **keys)), Site(**site))


def make_run(trainer, folder, name="c0", version=NEWEST, **variables):
    return RunContext(
        trainer.plan.configurations[name],
        seed=161,
        evidence=folder / "evidence",
        work=folder / "work",
        scratch=folder / "scratch",
        variables=variables,
        versions={"verl": version},
    )
