"""The sbatch array script of a plan."""

import shlex
from collections.abc import Sequence

from ..protocols.planning.plan import Plan
from .request import allocation_request, header_lines
from .site import Site
from .site_setup import setup_script

_FIND_RLVRAM = """\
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
    {fallback}
fi
"""
_NOT_FOUND = """\
echo "error: rlvram was not found. Set RLVRAM_PYTHON to the Python that has it." >&2
    exit 2"""
_CHAIN = """\
# The plan is larger than one array, so the first task of each array queues the next.
# A later array's name holds the first array's id, and its own first claim.
export RLVRAM_FIRST_JOB=$SLURM_ARRAY_JOB_ID
if [[ $SLURM_JOB_NAME =~ ^{chain_prefix}([0-9]+)[.]([0-9]+)$ ]]; then
    RLVRAM_FIRST_JOB=${{BASH_REMATCH[1]}}
    rlvram_index=$((rlvram_index + BASH_REMATCH[2]))
fi
left=$(({claims} - rlvram_index - {tasks}))
if ((SLURM_ARRAY_TASK_ID == 0 && left > 0)); then
    sbatch --job-name="{chain_prefix}$RLVRAM_FIRST_JOB.$((rlvram_index + {tasks}))" \\
        --array="0-$(((left < {tasks} ? left : {tasks}) - 1))%{at_once}" \\
        --dependency="afterany:$SLURM_ARRAY_JOB_ID" --partition="$SLURM_JOB_PARTITION" \\
        ${{SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"}} \\
        ${{SLURM_JOB_QOS:+"--qos=$SLURM_JOB_QOS"}} "$0" "$@"
fi
"""
CHAIN_PREFIX = "rlvram-chain-"


def array_script(
    plan: Plan,
    site: Site,
    claim_arguments: Sequence[str],
    max_array_size: int,
    python: str | None = None,
) -> str:
    """`claim_arguments` are those of `rlvram claim` but the index; `python` is the last resort."""
    claims, at_once = len(plan.claims), plan.protocol.resource_cap.max_concurrent_allocations
    tasks = min(claims, max_array_size)
    header = {
        "job-name": f"rlvram-{plan.name}",
        "array": f"0-{tasks - 1}%{at_once}",
        **allocation_request(plan.protocol, site),
    }
    protocol, *options = map(shlex.quote, claim_arguments)
    chain = _CHAIN.format(claims=claims, tasks=tasks, at_once=at_once, chain_prefix=CHAIN_PREFIX)
    fallback = f'rlvram=({shlex.quote(python)} -c "$start")' if python else _NOT_FOUND
    lines = [
        "#!/bin/bash",
        *header_lines(header),
        "",
        "# Written by `rlvram sbatch`. Arguments go on to `claim`: --out, --site, --rehearse.",
        "rlvram_index=${SLURM_ARRAY_TASK_ID:?submit this script with sbatch}",
        chain if tasks < claims else "",
        *([setup_script(site), ""] if site.setup else []),
        _FIND_RLVRAM.replace("{fallback}", fallback),
        " ".join(['exec "${rlvram[@]}" claim', protocol, '"$rlvram_index"', *options, "\\"]),
        f'    --protocol-sha256 {plan.protocol_sha256} "$@"',
    ]
    return "\n".join(lines) + "\n"
