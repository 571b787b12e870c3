"""`fit` on real Slurm, with real verl, Ray and vLLM on a CPU."""

import json
import subprocess

import pytest
from support.campaigns import RLVRAM, outcomes
from support.ray_runs import LOOPBACK_ONLY, SCRATCH, watched
from support.scripts import write_script, write_script_protocol

from rlvram.frameworks.verl import cpu
from rlvram.protocols.planning.load import SHIPPED

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slurm, pytest.mark.slow]


def test_the_overrides_that_fit_gives_run_within_the_margin(tmp_path, tiny_model, slurm):
    values = {"MODEL": tiny_model, "DATA": SHIPPED / "sums.parquet"}
    site = {"scratch_root": str(SCRATCH), "wrapper": LOOPBACK_ONLY, "python": str(cpu.PYTHON)}
    (tmp_path / "site.json").write_text(json.dumps(site))

    def on_slurm(*arguments):
        command = [*RLVRAM, *map(str, arguments), "--executor=slurm", "--site=site.json", "--json"]
        with watched(cancel=slurm.cancel_all):
            said = subprocess.check_output(command, cwd=tmp_path, timeout=3000)
            slurm.wait_until_empty(60)
        return json.loads(said)

    write_script(tmp_path, **values)
    options = "--device=host", "--seeds=1", "--max-runs=2", "--run-minutes=15"
    found = on_slurm("fit", "run.sh", *options, "--host-memory-mib=16000")
    print({key: value for key, value in found.items() if "token" in key or key == "overrides"})
    assert (found["ok"], found["answer"]["runs"]) == (True, 2)
    assert found["tokens_per_second"] >= found["own_tokens_per_second"] > 0
    assert found["longest_response_tokens"] <= found["response_cap_tokens"] == 4

    write_script(tmp_path, more=" ".join(found["overrides"]), **values)
    limits = {
        key: found[key] for key in ("device", "device_capacity_mib", "memory_margin_limit_mib")
    }
    pasted = write_script_protocol(
        tmp_path, [{"total_training_steps": 2}], host_memory_mib=16000, **limits
    )
    assert outcomes(on_slurm("run", pasted)) == [("within_margin", "completed")]
