"""The sbatch array script of a plan."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..protocols.kept_secrets import keep
from ..protocols.planning.plan import Plan
from ..protocols.secrets import hidden
from .job_environment import KEEP_ENVIRONMENT, NOTE_SBATCH_VARIABLES
from .request import Options, header_lines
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
SUBMISSION_OPTION = "--submission="
_CHAIN = f"""\
# The plan is larger than one array, so `claim` queues this script again for the next claims.
{KEEP_ENVIRONMENT}
if [[ ${{1:-}} == {SUBMISSION_OPTION}* ]]; then
    export RLVRAM_SUBMISSION=${{1#*=}}
    shift
fi
export RLVRAM_JOB_SCRIPT=$0 RLVRAM_SCRIPT_ARGUMENTS=$#"""


def array_script(
    plan: Plan,
    site: Site,
    request: Options,
    claim_arguments: Sequence[str],
    array_size: int,
    python: str | None = None,
    site_file: Path | None = None,
) -> str:
    """The script that `rlvram sbatch` prints.

    `claim_arguments` are all those of `rlvram claim` but the index. The script uses `python` if it
    finds rlvram nowhere else.
    """
    claims, at_once = plan.most_allocations, plan.most_at_once
    tasks = min(claims, array_size)
    header = {"job-name": f"rlvram-{plan.name}", "array": f"0-{tasks - 1}%{at_once}", **request}
    protocol, *options = map(shlex.quote, claim_arguments)
    setup = setup_script(site) if site.setup else ""
    if site_file and hidden(setup) != setup:  # others may read the script, so no secret goes in it
        private = shlex.quote(str(keep(setup, site_file.parent)))
        gone = "echo 'error: the set-up lines are gone; run rlvram sbatch again.' >&2; exit 2"
        setup = f"[[ -r {private} ]] || {{ {gone}; }}\nsource {private}"
    fallback = f'rlvram=({shlex.quote(python)} -c "$start")' if python else _NOT_FOUND
    lines = [
        "#!/bin/bash",
        *header_lines(header),
        "",
        "# Written by `rlvram sbatch`. Arguments go on to `claim`: --out, --site, --rehearse.",
        "rlvram_index=${SLURM_ARRAY_TASK_ID:?submit this script with sbatch}",
        NOTE_SBATCH_VARIABLES,
        f"{_CHAIN} RLVRAM_ARRAY_SIZE={tasks}\n" if tasks < claims else "",
        *([setup, ""] if setup else []),
        _FIND_RLVRAM.replace("{fallback}", fallback),
        " ".join(['exec "${rlvram[@]}" claim', protocol, '"$rlvram_index"', *options, "\\"]),
        f'    --protocol-sha256 {plan.protocol_sha256} "$@"',
    ]
    return "\n".join(lines) + "\n"
