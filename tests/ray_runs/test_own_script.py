"""A user's own script, with real verl, Ray, FSDP and vLLM on a CPU."""

import json
from ipaddress import ip_address

import pytest
from support.campaigns import outcomes
from support.ray_runs import SCRATCH, run_isolated, watched
from support.scripts import write_script, write_script_protocol

from rlvram.protocols.planning.load import SHIPPED
from rlvram.results.run.script_record import composed_config

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slow]


def test_a_script_trains_with_the_rows_columns_and_a_private_ray(tmp_path, tiny_model):
    exports = "export PYTHONPATH=$PWD CUDA_VISIBLE_DEVICES=0,1 RAY_ADDRESS=127.0.0.1:9"
    write_script(tmp_path, exports, MODEL=tiny_model, DATA=SHIPPED / "sums.parquet")
    protocol = write_script_protocol(
        tmp_path,
        [{"actor_micro_batch": 2, "total_training_steps": 2}],
        device="host",
        device_capacity_mib=16000,
        memory_margin_limit_mib=15000,
    )
    site, out = tmp_path / "site.json", tmp_path / "campaign"
    site.write_text(json.dumps({"scratch_root": str(SCRATCH)}))
    with watched() as seen:
        (audit,) = run_isolated([str(protocol), "--site", str(site), "--out", str(out)])
    assert outcomes(audit) == [("within_margin", "completed")]
    actor = composed_config(out / "claims/00000/run-1")["actor_rollout_ref"]["actor"]
    assert (actor["ppo_micro_batch_size_per_gpu"], actor["optim"]["lr"]) == (2, 2e-6)
    assert (seen.modes, seen.listeners) == ({"token"}, {ip_address("127.0.0.1")})
    made = {path.name for path in tmp_path.iterdir()}
    assert made.isdisjoint({"checkpoints", "dumps", "outputs", "wandb"})
