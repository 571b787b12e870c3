"""The steps that torch has counted: the command of each and its counts."""

import argparse
import json
import shlex
from pathlib import Path

DATA = Path(__file__).parents[1] / "data/torch"
COMMAND = "python tests/support/whole_step.py"


def parse_step(arguments=None):
    parser = argparse.ArgumentParser(COMMAND, description="Count one step of verl's trainer.")
    add = parser.add_argument
    add("model", help="a name in tests/data/torch/models.json")
    add("strategy", choices=("fsdp", "fsdp2"))
    add("--gpus", type=int, required=True)
    add("--tokens", type=int, required=True, help="of one micro batch, on one GPU")
    add("--micro-batches", type=int, default=2)
    add("--lora-rank", type=int, default=0)
    add("--dtype", choices=("fp32", "bf16"), default="fp32")
    add("--division", choices=("none", "copy", "in_place"), default="none", help="by temperature")
    add("--fsdp-size", type=int, default=-1)
    add("--sequence-parallel", type=int, default=1)
    add("--layers", type=int, help="in place of the model's own number")
    for flag in "defer", "entropy", "fused", "critic", "no-checkpointing", "no-reshard":
        add(f"--{flag}", action="store_true")
    add("--real-tensors", action="store_true", help="read the CPU's allocator instead")
    return parser.parse_args(arguments)


def step_of(command):
    return parse_step(shlex.split(command.removeprefix(COMMAND)))


def model_config(step):
    config = json.loads((DATA / "models.json").read_text())[step.model]
    return config | {"num_hidden_layers": step.layers or config["num_hidden_layers"]}


def stored_steps(name):
    return [json.loads(line) for line in (DATA / f"{name}.jsonl").read_text().splitlines()]
