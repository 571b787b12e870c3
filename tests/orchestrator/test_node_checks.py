"""A node's GPUs against the protocol's accelerator."""

import pytest
from support.campaigns import write_protocol

from rlvram.monitors.devices.base import virtual_device
from rlvram.orchestrator.node_checks import node_problems
from rlvram.protocols.planning.load import load_plan


@pytest.mark.parametrize(
    ("stated", "found", "is_accepted"),
    [
        ("H100", "NVIDIA H100 80GB HBM3", True),
        ("A100-80GB", "NVIDIA A100-SXM4-80GB", True),
        ("MI300X", "AMD Instinct MI300X VF", True),
        ("H100", "NVIDIA A100-SXM4-80GB", False),
        ("A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB", False),
    ],
)
def test_a_short_name_stands_for_every_board_of_its_gpu(tmp_path, stated, found, is_accepted):
    plan = load_plan(write_protocol(tmp_path, accelerator=stated))
    problems = list(node_problems(plan, [virtual_device("GPU-0", found, 0, 40960)]))
    assert (problems == []) == is_accepted
