"""`fit` on two Slurm nodes, with real verl on a CPU, from a job file that builds its own Ray.

The job has Dr. GRPO's loss, which depends on the update's micro batch.
"""

import json
import shutil

import pytest
from support.campaigns import RLVRAM
from support.ray_runs import SCRATCH, watched
from support.scripts import ARGUMENTS
from support.trials import snapshot, write_stubs

from rlvram.frameworks.verl import cpu
from rlvram.protocols.planning.load import SHIPPED
from rlvram.protocols.probing.loss import TOLERANCE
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
    python3 -m verl.trainer.main_ppo {arguments} trainer.nnodes="$SLURM_NNODES" \\
    data.max_response_length=32 actor_rollout_ref.rollout.max_model_len=64 \\
    actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm > train.log 2>&1 &
wait
pkill -f vllm
find "$out" -name 'optim*.pt' -delete
hf upload me/model "$out"
"""


def test_it_probes_and_proves_and_touches_nothing_of_the_users(tmp_path, tiny_model, two_nodes):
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
    command += ["--within=30m", "--capacity-mib=16000"]
    with watched(cancel=two_nodes.cancel_all) as seen:
        two_nodes.run(*command, "--no-wait")
        two_nodes.wait_until_empty(1900)
    found = json.loads(two_nodes.run(*command))

    ran = {slot["purpose"]: slot for slot in found["slots"] if slot["folder"]}
    assert (ran["probe"]["reason"], found["allocations"]) == ("probed", 1), ran
    slot = ran["proof"]
    assert (slot["state"], slot["steps_done"], found["ok"]) == ("within_margin", 2, True), slot
    assert found["proof"]["worst_case"]
    stages = {"actor_logprob", "actor_update", "weight_sync", "validation", "checkpoint"}
    assert set(found["proof"]["stages"]) == stages
    assert list((tmp_path / "campaign").glob("work/*/*")) == []
    [effect] = found["answer"]["loss_effects"]
    assert (effect["stage"], effect["changed"]) == ("actor_update", False)
    assert effect["gradient_difference"] > TOLERANCE
    assert "loss_scale_factor" in " ".join(found["splits"])
    config = composed_config(tmp_path / "campaign" / slot["folder"])
    assert (config["trainer"]["nnodes"], config["trainer"]["n_gpus_per_node"]) == (2, 1)
    actor = config["actor_rollout_ref"]["actor"]
    assert (actor["ppo_micro_batch_size_per_gpu"], actor["use_dynamic_bsz"]) == (1, False)
    raylets = {(each["VLLM_HOST_IP"], each["OWN_SETTING"]) for each in seen.raylets.values()}
    assert raylets == {(address, "7") for address in two_nodes.addresses}

    after = snapshot(user)
    assert {name: after.get(name) for name in before} == before
    assert [name for name in after.keys() - before.keys() if "fit-" not in name] == []
    assert not started.exists()
    assert {text.split()[0] for text in found["skipped"]} == {
        *("rm", "mkdir", "ray", "srun", "sleep", "pkill", "find", "hf")
    }
