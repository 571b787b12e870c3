"""The test cluster of two nodes is what the tests on it take it for."""

import json
import shlex
import sys

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("two-nodes")]

FIRST_GPU = """
import pynvml, socket
pynvml.nvmlInit()
print(socket.gethostname(), pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0)))
"""


def test_a_job_runs_on_both_nodes_and_each_has_its_own_gpus(two_nodes, node_gpus, tmp_path):
    task = shlex.join([sys.executable, "-c", FIRST_GPU])
    output = tmp_path / "output"
    request = ("--nodes=2", "--gpus-per-node=1", f"--output={output}")
    two_nodes.run("sbatch", *request, f"--wrap={task} && srun -N2 {task}")
    two_nodes.wait_until_empty()

    batch, *tasks = output.read_text().splitlines()
    nodes = zip(two_nodes.names, node_gpus, strict=True)
    expected = [f"{name} {gpus.uuids[0]}" for name, gpus in nodes]
    assert (batch, sorted(tasks)) == (expected[0], expected)
    assert not set(node_gpus[0].uuids) & set(node_gpus[1].uuids)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_has_a_route_only_to_the_other(two_nodes, rank):
    def routes(family):
        command = ("ip", "-json", family, "route", "show", "table", "all", "type", "unicast")
        listed = json.loads(two_nodes.run(*two_nodes.prefixes[rank], *command))
        return {(route["dst"], route.get("gateway")) for route in listed}

    assert routes("-4") == {("10.99.0.0/30", None)}
    assert routes("-6") <= {("::1", None), ("fe80::/64", None)}
