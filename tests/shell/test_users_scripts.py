"""Scripts in the shapes of verl's examples, its recipes and Slurm jobs are taken as they are."""

import pytest
from support.damage import outcomes_of_damage

from rlvram.frameworks.verl.scripts.checks import command_problems
from rlvram.frameworks.verl.scripts.reading import read_command
from rlvram.frameworks.verl.scripts.skipped import skipped_commands
from rlvram.protocols.errors import refuse

EXAMPLE = r"""#!/usr/bin/env bash
set -xeuo pipefail
ulimit -n 65535; ENGINE=${1:-vllm}
DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}
GPUS=${GPUS:-$(python3 -c "import torch; print(torch.cuda.device_count())")}
MODEL=${MODEL:-$HOME/models/small}
export CUDA_DEVICE_MAX_CONNECTIONS=1 PYTHONPATH=$(pwd):${PYTHONPATH:-}
case "$DEVICE" in gpu) ;; npu) export HCCL_TIMEOUT=9 ;; *) exit 1 ;; esac
huggingface-cli download org/small --local-dir "$MODEL"
if [ ! -f "$HOME/data/train.parquet" ]; then
    python3 examples/data_preprocess/sums.py --local_save_dir "$HOME/data"
fi
[ -d "$HOME/converted" ] || python scripts/convert.py --source "$MODEL" --to "$HOME/converted"
LAUNCH=(python3)
if [ "$DEVICE" = gpu ]; then LAUNCH=(uv run --frozen --all-packages --extra "$ENGINE" python3); fi
mkdir -p logs && stamp=$(date +%Y%m%d)
"${LAUNCH[@]}" -m verl.trainer.main_ppo --config-path=config --config-name='ppo_trainer.yaml' \
    data.train_files="['$HOME/data/train.parquet']" actor_rollout_ref.model.path="$MODEL" \
    trainer.n_gpus_per_node="$GPUS" trainer.experiment_name="$(basename "$0" .sh)-$stamp" \
    data.train_batch_size=64 "$@" 2>&1 | tee "logs/$stamp.log"
"""
RECIPE = r"""#!/usr/bin/env bash
set -xeuo pipefail
RAY_ADDRESS=${RAY_ADDRESS:-"http://localhost:8265"}
WORKING_DIR=${WORKING_DIR:-"${PWD}"}
RUNTIME_ENV=${RUNTIME_ENV:-"${WORKING_DIR}/verl/trainer/runtime_env.yaml"}
RAY_DATA_HOME=${RAY_DATA_HOME:-"${HOME}/store"}
name="run-$(git rev-parse --short HEAD)"
pip install -q math-verify; pkill -9 -f vllm || true
ray job submit --no-wait --runtime-env="${RUNTIME_ENV}" --address "$RAY_ADDRESS" \
    --working-dir "${WORKING_DIR}" \
    -- python3 -m recipe.sums.main_sums data.train_files="${RAY_DATA_HOME}/train.parquet" \
    data.train_batch_size=$((8 * 8)) trainer.experiment_name="$name" \
    trainer.default_local_dir="${RAY_DATA_HOME}/ckpts/$name"
"""
JOB = r"""#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=64
module purge; module load cuda; source ~/conda/etc/profile.d/conda.sh; conda activate verl
cd "$SLURM_SUBMIT_DIR"
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
address=$(srun --nodes=1 --ntasks=1 -w "${nodes[0]}" hostname --ip-address)
if [[ "$address" == *" "* ]]; then IFS=' ' read -ra each <<<"$address"; address=${each[0]}; fi
head=$address:6379; export head
in_image=(apptainer run --nv --bind "$PWD" verl.sif)
srun -N1 -w "${nodes[0]}" "${in_image[@]}" ray start --head --node-ip-address="$address" --block &
sleep 10
for ((i = 1; i < SLURM_JOB_NUM_NODES; i++)); do
    srun -N1 -w "${nodes[$i]}" "${in_image[@]}" ray start --address "$head" --block &
    sleep 5
done
python3 -c 'import ray; ray.init(address="auto"); print(ray.nodes())'
PYTHONUNBUFFERED=1 srun --overlap -N1 -w "${nodes[0]}" "${in_image[@]}" \
    python3 -m verl.trainer.main_ppo data.train_files=data/train.parquet data.train_batch_size=64 \
    trainer.n_gpus_per_node="$SLURM_GPUS_PER_NODE" trainer.nnodes="$SLURM_NNODES" &> "$SLURM_JOB_ID"
python3 -m verl.model_merger merge --local_dir checkpoints
"""
FILES = {
    "verl/__init__.py": "",
    "verl/trainer/runtime_env.yaml": "working_dir: ./\nenv_vars: {TORCH_NCCL_ASYNC: '1'}\n",
    "examples/data_preprocess/sums.py": "name = 'train.parquet'",
    **dict.fromkeys(("data/train.parquet", "models/small/config.json", "converted/weights"), ""),
}


@pytest.mark.parametrize("files", [{}, FILES], ids=["alone", "with its files"])
@pytest.mark.parametrize(
    ("text", "skipped"),
    [(EXAMPLE, "huggingface-cli download"), (RECIPE, "pkill -9"), (JOB, "model_merger")],
    ids=["example", "recipe", "job"],
)
def test_it_is_taken_unedited(tmp_path, text, skipped, files):
    for name, content in {**files, "run.sh": text}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    script = read_command(["bash", "run.sh"], tmp_path, {"HOME": str(tmp_path)})
    assert [*script.unread, *command_problems(script)] == []
    batch_size = script.overrides.texts["data.train_batch_size"]
    assert (batch_size, script.launch_folder) == ("64", tmp_path)
    listed = "\n".join(skipped_commands(script))
    assert skipped in listed
    assert not any(word in listed for word in ("main_", "module ", "conda", "ulimit", "scontrol"))


def test_a_damaged_script_is_judged_or_refused(tmp_path):
    def judge(text):
        (tmp_path / "run.sh").write_text(text)
        script = read_command(["bash", "run.sh"], tmp_path, {"HOME": str(tmp_path)})
        refuse(command_problems(script))
        assert not any("\0" in each for each in skipped_commands(script))

    assert outcomes_of_damage(judge, RECIPE + JOB, tries=60, most_edits=4) == {"read", "refused"}
