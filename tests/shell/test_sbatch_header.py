"""What the header's reader works out from sbatch's options."""

import pytest

from rlvram.shell.sbatch_header import parse_header


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("9:30", 9), ("2:30:00", 150), ("1-2", 1560), ("0-0:30", 30), ("UNLIMITED", 0)],
)
def test_it_reads_each_form_of_a_time_limit(time, minutes):
    assert parse_header(f"#SBATCH -t {time}").time_limit_minutes == minutes


@pytest.mark.parametrize(
    ("options", "cpus", "memory_mib"),
    [
        ("--ntasks-per-node=2 -c 8 --mem-per-cpu=2G", 16, 32768),
        ("--cpus-per-gpu=3 --mem=0 --mem-per-gpu=100", 12, 400),
        ("-J name", 0, 0),
    ],
)
def test_it_adds_up_the_cpus_and_memory_of_a_node_with_four_gpus(options, cpus, memory_mib):
    header = parse_header(f"#SBATCH {options}")
    assert (header.cpus_on_a_node(1, 4), header.host_memory_mib(cpus, 4)) == (cpus, memory_mib)
