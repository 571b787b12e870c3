"""`predict --accelerator` knows a GPU's memory from its name, or refuses."""

from pathlib import Path

import pytest

from rlvram.estimate.gpus import GPUS, find_gpu

PREDICT = ("predict", "--model", "Qwen/Qwen2.5-3B-Instruct", "--gpus", 2, "--accelerator")


@pytest.mark.parametrize(
    ("name", "capacity_mib"),
    [
        ("NVIDIA A100-SXM4-80GB", 81920),
        ("NVIDIA A100 80GB PCIe", 81920),
        ("NVIDIA A100-PCIE-40GB", 40960),
        ("a100_80g", 81920),
        ("NVIDIA H100 80GB HBM3", 81559),
        ("h100", 81559),
        ("NVIDIA H100 NVL", 95830),
        ("H20", 97871),
        ("H200", 143771),
        ("NVIDIA GH200 480GB", 97871),
        ("NVIDIA GeForce RTX 4090", 24564),
        ("3090 24GB", 24576),
        ("Tesla V100-SXM2-32GB", 32768),
        ("AMD Instinct MI250X", 65520),
        ("AMD Instinct MI300X VF", 196288),
        ("AMD Instinct MI308X OAM", 196592),
        ("MI350X", 294896),
        ("NVIDIA B300 SXM6 AC", 275040),
        ("NVIDIA A100-SXM-64GB", 65536),
    ],
)
def test_a_name_gives_the_capacity(cli, name, capacity_mib):
    (answer,) = cli(*PREDICT, name)
    assert answer["device_capacity_mib"] == capacity_mib
    assert answer["margin_limit_mib"] == capacity_mib * 95 // 100


@pytest.mark.parametrize(
    "name",
    [
        "RTX 6000",
        "A100 48GB",
        "NVIDIA A100-SXM4-40GB MIG 3g.20gb",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "Ascend 910B",
    ],
)
def test_an_ambiguous_or_unknown_name_needs_a_capacity(cli, name):
    refusal = cli(*PREDICT, name, exit_code=2)
    assert name in refusal
    assert "--capacity-mib" in refusal
    (answer,) = cli(*PREDICT, name, "--capacity-mib", 50000)
    assert answer["device_capacity_mib"] == 50000


@pytest.mark.parametrize(
    ("name", "capacities_mib"),
    [
        ("A100", [40960, 81920]),
        ("NVIDIA A800-SXM4", [40960, 81920]),
        ("V100", [16384, 32768]),
        ("GH200", [97871, 146831]),
    ],
)
def test_a_name_with_two_sizes_gets_both_answers(cli, name, capacities_mib):
    assert [each["device_capacity_mib"] for each in cli(*PREDICT, name)] == capacities_mib


def test_a_given_capacity_replaces_the_tables(cli):
    (answer,) = cli(*PREDICT, "NVIDIA A40", "--capacity-mib", 49140)
    assert answer["device_capacity_mib"] == 49140


def test_every_name_that_a_refusal_offers_works_and_is_in_the_manual():
    assert [find_gpu(gpu.name) for gpu in GPUS] == list(GPUS)
    manual = " ".join((Path(__file__).parents[2] / "docs/prediction.md").read_text().split())
    assert [gpu.name for gpu in GPUS if gpu.name not in manual] == []
