"""What is taken for granted about the machine that runs a script. Each assumption is stated."""

import re
from dataclasses import replace
from itertools import takewhile

from ..expansion.variables import Assignment
from ..files import read_file
from ..shell import Shell
from ..state import Variable
from ..unknown import Truth, doubt, shown

_SOFTWARE = re.compile(
    r"activate(\.\w+)?$|conda\b|mamba\b|\b(module|lmod|spack|pyenv|pixi)\b|/etc/profile"
    r"|\.(bashrc|bash_profile|profile|zshrc)$|^/usr/(share|local/Ascend)/|/\.(cargo|local/bin)/env$"
)
_NPU_PROBE = re.compile(r"npu-smi\b|\S*python[\d.]* -c \s*import (torch\s*,\s*)?torch_npu\b")
_DEVICE_NAMES = re.compile(r"(?i)device(_?(type|name))?|accelerator")
_GPU_AS_A_CHOICE = re.compile(r"""\bgpu["']?\s*[\])|]""")
_SBATCH_OPTIONS = {
    r"--nodes|-N": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"--gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    r"--gres[= ]gpu": ("SLURM_GPUS_ON_NODE",),
    r"--gpus|-G": ("SLURM_GPUS",),
    r"--cpus-per-task|-c": ("SLURM_CPUS_PER_TASK",),
}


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
    device = "gpu" if _GPU_AS_A_CHOICE.search(read_file(shell, shell.file)) else "cuda"
    shell.assume(f"The probe at {shell.place} is taken to give {name}={device}")
    return replace(assignment, value=device)


def sbatch_directives(text: str) -> list[str]:
    """What follows each #SBATCH. Slurm reads them only up to the first command."""
    lines = (line.strip() for line in text.splitlines())
    header = takewhile(lambda line: not line or line.startswith("#"), lines)
    return [line[7:].partition("#")[0] for line in header if line.startswith("#SBATCH")]


def enter_batch_job(shell: Shell, text: str, options: str = "") -> None:
    """Set the variables that Slurm derives from the #SBATCH lines and sbatch's own options."""
    directives = sbatch_directives(text)
    shell.is_batch_job |= bool(directives or options)
    request = " ".join([*directives, options])
    for option, names in _SBATCH_OPTIONS.items():
        values = re.findall(
            rf"(?<!\S)(?:{option})[=: ] *(\S+)", re.sub(r" -N(?=\d)", " -N ", request)
        )
        value = values[-1].strip("\"'") if values else ""
        for name in names:
            count = value if name == "SLURM_GPUS_PER_NODE" else value.rpartition(":")[2]
            exported = shell.state.text(name, count)
            if count.isdigit() and exported != count:
                shell.assume(f"{name} is taken as {shown(exported)}, not as the job's own {count}")
            elif count.isdigit():
                shell.state.put(name, Variable({0: count}, frozenset("x")))
                shell.findings.from_slurm.add(name)
