"""Probes of a real model with torch alone, on an idle GPU. `-m gpu -rP` prints the figures."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.real_gpu import QWEN_1_5B

from rlvram.protocols.probing.loss import TOLERANCE

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

TOKENS = 1024


def probed(source, gpu, *sizes):
    """Probe these micro batches in one process. Returns its figures, and the peak that NVML saw."""
    program = Path(__file__).with_name("probed_actor.py")
    words = [sys.executable, program, "cuda", json.dumps(QWEN_1_5B), TOKENS, *sizes]
    sampled_mib = 0
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            sampled_mib = max(sampled_mib, source.used_mib(gpu["uuid"]))
            time.sleep(0.005)
        assert process.returncode == 0
        return json.load(process.stdout), sampled_mib


def test_a_probes_peak_is_that_of_a_fresh_process_as_nvml_sees_it(source, gpu):
    figures, _ = probed(source, gpu, 1, 2, 8, 2)
    _, fresh_mib = probed(source, gpu, 2)
    print(f"{gpu['name']}: {figures}; micro batch 2 in a fresh process: {fresh_mib:,.0f} MiB")
    one, two, eight, again = (each["peak_mib"] for each in figures["peaks"])
    assert one < two < eight
    assert [two, again] == pytest.approx([fresh_mib] * 2, rel=0.05)
    assert figures["same"][0] < TOLERANCE < figures["dr_grpo"][0]
