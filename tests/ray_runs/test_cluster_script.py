"""`fit` on two Slurm nodes, with real verl on a CPU, from a job file that builds its own Ray."""

import json
import shutil

import pytest
from support.campaigns import RLVRAM
from support.ray_runs import SCRATCH, watched
from support.scripts import ARGUMENTS
from support.trials import snapshot, write_stubs

from rlvram.frameworks.verl import cpu
from rlvram.protocols.planning.load import SHIPPED
from rlvram.results.run.script_record import composed_config

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slurm]

JOB = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --time=3-00:00:00
set -euo pipefail
cd "${{SLURM_SUBMIT_DIR:-$(dirname "$0")}}"
export PATH={stubs}:$PATH
MODEL=model DATA=sums.parquet LR=2e-6 out=checkpoints
rm -rf logs "$out"/global_step_*
mkdir -p logs

hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
address=$(srun --nodes=1 --ntasks=1 -w "${{hosts[0]}}" hostname):6379
ray stop --force || true
srun --nodes=1 --ntasks=1 -w "${{hosts[0]}}" ray start --head --port=6379 --block &
sleep 300
for host in "${{hosts[@]:1}}"; do
    srun --nodes=1 --ntasks=1 -w "$host" ray start --address "$address" --block &
done
sleep 600

ray job submit --no-wait --runtime-env-json='{{"env_vars": {{"OWN_SETTING": "7"}}}}' -- \\
    python3 -m verl.trainer.main_ppo {arguments} trainer.nnodes="$SLURM_NNODES" > train.log 2>&1 &
wait
pkill -f vllm
find "$out" -name 'optim*.pt' -delete
hf upload me/model "$out"
"""


def test_it_trains_and_touches_nothing_of_the_users(tmp_path, tiny_model, two_nodes):
    user = tmp_path / "user"
    started = write_stubs(tmp_path / "stubs", ["ray", "srun", "pkill", "hf", "rm", "sleep"])
    for name in ("checkpoints/global_step_9/optim.pt", "logs/old.txt", "train.log"):
        (user / name).parent.mkdir(parents=True, exist_ok=True)
        (user / name).write_text("precious")
    (user / "checkpoints/latest_checkpointed_iteration.txt").write_text("9")
    shutil.copytree(tiny_model, user / "model")
    shutil.copy(SHIPPED / "sums.parquet", user)
    (user / "job.sbatch").write_text(JOB.format(stubs=started.parent, arguments=ARGUMENTS))
    # Ray gives its workers so low a priority that on a busy machine they would time out.
    site = {"python": str(cpu.PYTHON), "environment": {"RAY_worker_niceness": "0"}}
    (tmp_path / "site.json").write_text(json.dumps(site | {"scratch_root": str(SCRATCH)}))
    before = snapshot(user)

    command = ["env", "-C", user, *RLVRAM, "fit", "job.sbatch", "--executor=slurm", "--json"]
    command += ["--site", tmp_path / "site.json", "--out", tmp_path / "campaign", "--device=host"]
    command += ["--seeds=1", "--max-runs=1", "--run-minutes=20", "--capacity-mib=16000"]
    with watched(cancel=two_nodes.cancel_all) as seen:
        two_nodes.run(*command, "--no-wait")
        two_nodes.wait_until_empty(1500)
    found = json.loads(two_nodes.run(*command))

    [slot] = [slot for slot in found["slots"] if slot["folder"]]
    assert (slot["state"], slot["steps_done"], found["ok"]) == ("within_margin", 2, True), slot
    assert found["overrides"] is not None
    trainer = composed_config(tmp_path / "campaign" / slot["folder"])["trainer"]
    assert (trainer["nnodes"], trainer["n_gpus_per_node"]) == (2, 1)
    raylets = sorted(seen.raylets.values(), key=lambda each: each["SLURMD_NODENAME"])
    assert [each["VLLM_HOST_IP"] for each in raylets] == list(two_nodes.addresses)
    assert [each["OWN_SETTING"] for each in raylets] == ["7", "7"]

    after = snapshot(user)
    assert {name: after.get(name) for name in before} == before
    assert [name for name in after.keys() - before.keys() if "fit-" not in name] == []
    assert not started.exists()
    assert {text.split()[0] for text in found["skipped"]} == {
        *("rm", "mkdir", "ray", "srun", "sleep", "pkill", "find", "hf")
    }
