"""What is taken for granted about the machine that runs a script. Each assumption is stated."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from ..expansion.variables import Assignment
from ..files import read_file
from ..sbatch_header import Header, parse_header
from ..shell import Shell
from ..state import Variable
from ..unknown import Truth, doubt, shown, skipped_mark

_SOFTWARE = re.compile(
    r"activate(\.\w+)?$|conda\b|mamba\b|\b(module|lmod|spack|pyenv|pixi)\b|/etc/profile"
    r"|\.(bashrc|bash_profile|profile|zshrc)$|^/usr/(share|local/Ascend)/|/\.(cargo|local/bin)/env$"
)
_NPU_PROBE = re.compile(r"npu-smi\b|\S*python[\d.]* -c \s*import (torch\s*,\s*)?torch_npu\b")
_DEVICE_NAMES = re.compile(r"(?i)device(_?(type|name))?|accelerator")
_GPU_AS_A_CHOICE = re.compile(r"""\bgpu["']?\s*[\])|]""")


def prepares_software(name: str) -> bool:
    """Whether a file or command only makes programs available, as conda's and venv's do."""
    return bool(_SOFTWARE.search(shown(name)))


def is_npu_probe(shell: Shell, words: list[str]) -> bool:
    """A probe for an Ascend NPU, which fails on a GPU machine."""
    found = _NPU_PROBE.match(" ".join(word[:200] for word in words[:3]))
    if found:
        shell.assume(f"The probe at {shell.place} is taken to find a GPU, not an NPU")
    return bool(found)


def is_installed(shell: Shell, name: str) -> Truth:
    if is_npu_probe(shell, [name]):
        return False
    return shell.because(f"whether {shown(name)[:50]} is installed")


def with_assumed_device(shell: Shell, assignment: Assignment, written: str) -> Assignment:
    """DEVICE=$(PROBE) is the script's own word for a GPU."""
    name, value = assignment.name, assignment.value
    is_probe = _DEVICE_NAMES.fullmatch(name) and re.search(r"\$\(|`", written)
    if not (is_probe and isinstance(value, str) and doubt(value) and shown(value) == "?"):
        return assignment
    if skipped_mark(value):  # in a trial it would give nothing
        return assignment
    device = "gpu" if _GPU_AS_A_CHOICE.search(read_file(shell, shell.file)) else "cuda"
    shell.assume(f"The probe at {shell.place} is taken to give {name}={device}")
    return replace(assignment, value=device)


def enter_batch_job(shell: Shell, text: str, options: Sequence[str] = ()) -> dict[str, str]:
    """Set and return the variables that Slurm derives from the #SBATCH lines and sbatch's words."""
    given = parse_header(f"#SBATCH {shlex.join(options)}")
    header = Header(parse_header(text).options | given.options)
    shell.is_batch_job |= bool(options or re.match(r"([ \t]*(#.*)?\n)*?#SBATCH", text))
    found = {}
    for name, value in _slurm_variables(header).items():
        exported = shell.state.text(name, value)
        if exported == value:
            found[name] = value
        else:
            shell.assume(f"{name} is taken as {shown(exported)}, not as the job's own {value}")
    folder = shell.state.text("SLURM_SUBMIT_DIR") or shell.state.text("PWD")
    for name, value in (
        {**found, "SLURM_SUBMIT_DIR": folder} if shell.is_batch_job else {}
    ).items():
        shell.state.put(name, Variable({0: value}, frozenset("x")))
        shell.findings.from_slurm.add(name)
    if "export" not in given.options:  # which would replace the line
        found |= _export(shell, header.options.get("export", ""))
    return found


def _export(shell: Shell, listed: str) -> dict[str, str]:
    """Set and return the values of `#SBATCH --export`. The user's own variables win."""
    found = {}
    for name, value in re.findall(r"(?:^|,)([A-Za-z_]\w*)=([^,]*)", listed):
        if (exported := shell.state.text(name, value)) == value:
            shell.state.put(name, Variable({0: value}, frozenset("x")))
            found[name] = value
        else:
            shell.assume(f"{name} is taken as {shown(exported)}, not as in #SBATCH --export")
    return found


def _slurm_variables(header: Header) -> dict[str, str]:
    gpus = header.gpus
    # With --gpus, Slurm may spread them unevenly.
    is_even = gpus and (gpus.option != "gpus" or header.count("nodes") == 1)
    values = {
        "SLURM_NNODES": header.options.get("nodes"),
        "SLURM_JOB_NUM_NODES": header.options.get("nodes"),
        "SLURM_NTASKS": header.options.get("ntasks"),
        "SLURM_NTASKS_PER_NODE": header.options.get("ntasks-per-node"),
        "SLURM_CPUS_PER_TASK": header.options.get("cpus-per-task"),
        "SLURM_GPUS": header.options.get("gpus", "").rpartition(":")[2],
        "SLURM_GPUS_PER_NODE": header.options.get("gpus-per-node"),
        "SLURM_GPUS_ON_NODE": str(gpus.per_node) if gpus and is_even else None,
    }
    return {name: value for name, value in values.items() if value and value.isdigit()}
