"""The allocated memory against torch's count of whole steps at real sizes. `-s` prints errors."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.step_formulas import case_of, formula_bytes
from support.torch_steps import COMMAND, step_of, stored_steps
from support.verl import NEWEST, verl_folder

from rlvram.estimate.memory.case import Outlook
from rlvram.estimate.memory.volumes import volumes

TOLERANCE = 0.05
COUNTED_AGAIN = [
    "Qwen2.5-0.5B fsdp --gpus 1 --tokens 4096",
    "Llama-3.2-1B fsdp2 --gpus 16 --tokens 256 --fsdp-size 8",
]
SMALL = [
    "small fsdp --gpus 4 --tokens 64 --lora-rank 8",
    "small-tied fsdp2 --gpus 4 --tokens 16 --defer",
]


def errors(record):
    formula = formula_bytes(step_of(record["command"]))
    return {part: formula[part] / counted - 1 for part, counted in record["bytes"].items()}


@pytest.mark.parametrize(("name", "fewest"), [("steps", 60), ("fresh_steps", 15)])
def test_every_part_of_every_stored_step_is_within_five_percent(name, fewest):
    found = {record["command"]: errors(record) for record in stored_steps(name)}
    print(f"\n{name}: {len(found)}")
    for part in "resting", "forward", "backward", "optimizer":
        each = [parts[part] for parts in found.values()]
        median = statistics.median(map(abs, each))
        print(f"{part}: median {median:.2%}, from {min(each):+.1%} to {max(each):+.1%}")
    assert len(found) >= fewest
    assert {key: off for key, off in found.items() if max(map(abs, off.values())) > TOLERANCE} == {}


def test_what_a_pass_adds_is_close_by_itself():
    """The weights and Adam's moments are easy to count, and must not hide an error in a pass."""
    shares = []
    for record in stored_steps("steps") + stored_steps("fresh_steps"):
        counted, formula = record["bytes"], formula_bytes(step_of(record["command"]))
        shares += [
            (formula[part] - formula["resting"]) / (counted[part] - counted["resting"]) - 1
            for part in ("forward", "backward")
        ]
    print(f"\nadded by a pass: from {min(shares):+.1%} to {max(shares):+.1%}")
    assert max(map(abs, shares)) < 2 * TOLERANCE


def test_only_the_lower_bound_spreads_few_experts_over_many_gpus():
    case = case_of(step_of("Mixtral-8x7B fsdp2 --gpus 64 --tokens 1024"))
    even_mib = case.model.parameter_count * 4 / 64 / 2**20
    assert volumes(case, Outlook.LOW).actor.shard == pytest.approx(even_mib)
    assert volumes(case).actor.shard > 7 * even_mib  # the first GPU has one of eight experts
    for other in case.with_columns(strategy="fsdp"), case.with_columns(verl_version="0.7.1"):
        assert volumes(other).actor.shard == pytest.approx(even_mib)


def test_adapters_on_attention_alone_copy_no_experts():
    case = case_of(step_of("Qwen3-30B-A3B fsdp2 --gpus 8 --tokens 1024 --lora-rank 1"))
    attention = replace(case, stack=case.stack.model_copy(update={"target_modules": ("q_proj",)}))
    copied, plain = (volumes(each).actor.forward["mlp"].units for each in (case, attention))
    assert copied - plain == pytest.approx(128 * 3 * 2048 * 768 * 2 / 2**20, rel=0.01)


@pytest.fixture(scope="module")
def counted_now():
    pytest.importorskip("peft")
    steps = [*COUNTED_AGAIN, *SMALL, *(f"{each} --real-tensors" for each in SMALL)]
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/whole_step.py"],
        input="\n".join(steps),
        env=os.environ | {"PYTHONPATH": str(verl_folder(NEWEST)), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    records = map(json.loads, done.stdout.splitlines())
    return {step: record["bytes"] for step, record in zip(steps, records, strict=True)}


@pytest.mark.verl
@pytest.mark.xdist_group("whole steps")
def test_torch_still_counts_what_is_stored(counted_now):
    stored = {record["command"]: record["bytes"] for record in stored_steps("steps")}
    for step in COUNTED_AGAIN:
        assert counted_now[step] == pytest.approx(stored[f"{COMMAND} {step}"], rel=0.001)


@pytest.mark.verl
@pytest.mark.xdist_group("whole steps")
def test_fake_tensors_count_as_the_real_allocator_does(counted_now):
    for step in SMALL:
        fake, real = counted_now[step], counted_now[f"{step} --real-tensors"]
        assert fake["backward"] - fake["resting"] == pytest.approx(real["added"], rel=0.01)
