#!/bin/bash
#SBATCH --job-name=rlvram-host_capacity
#SBATCH --array=0-8%3
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus=4
#SBATCH --cpus-per-task=64
#SBATCH --mem=384G
#SBATCH --time=00:55:00
#SBATCH --signal=B:USR2@30
#SBATCH --no-requeue

# Written by `rlvram sbatch`. Arguments go on to `claim`: --out, --site, --rehearse.
rlvram_index=${SLURM_ARRAY_TASK_ID:?submit this script with sbatch}
# These variables beat the header, so `claim` checks them.
export RLVRAM_SBATCH_VARIABLES="${!SBATCH_*}"

# Slurm runs a copy of this file, so the checkout is looked for where it was submitted.
submitted=${SLURM_SUBMIT_DIR:-$PWD}
# Like `python -m rlvram`, but no module in this folder can shadow a real one.
start='import sys; sys.path = [p for p in sys.path if p]; import rlvram.__main__'
if [[ -n ${RLVRAM_PYTHON:-} ]]; then
    rlvram=("$RLVRAM_PYTHON" -c "$start")
elif command -v rlvram >/dev/null; then
    rlvram=(rlvram)
elif [[ -x $submitted/.venv/bin/rlvram ]]; then
    rlvram=("$submitted/.venv/bin/rlvram")
elif [[ -x $submitted/../.venv/bin/rlvram ]]; then
    rlvram=("$submitted/../.venv/bin/rlvram")
else
    echo "error: rlvram was not found. Set RLVRAM_PYTHON to the Python that has it." >&2
    exit 2
fi

exec "${rlvram[@]}" claim host_capacity "$rlvram_index" \
    --protocol-sha256 22598aea2f37be15abe47c3894ec26572fb8706b686848863ccd40e4bd06903d "$@"
