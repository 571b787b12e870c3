"""What the reader assumes about the machine that runs a script. The user gets a note for each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..expansion.variables import Assignment
from ..files import read_file
from ..sbatch_header import parse_header
from ..shell import Shell
from ..state import Variable
from ..trial.wrappers import parse_export
from ..unknown import mark_in, shown, skipped_mark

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
    """Whether a command probes for an Ascend NPU, and so fails on a GPU machine."""
    found = _NPU_PROBE.match(" ".join(word[:200] for word in words[:3]))
    if found:
        shell.assume(f"The probe at {shell.place} is taken to find a GPU, not an NPU")
    return bool(found)


def with_assumed_device(shell: Shell, assignment: Assignment, written: str) -> Assignment:
    """Give `DEVICE=$(PROBE)` the script's own word for a GPU: "gpu" or "cuda"."""
    name, value = assignment.name, assignment.value
    is_probe = _DEVICE_NAMES.fullmatch(name) and re.search(r"\$\(|`", written)
    if not (is_probe and isinstance(value, str) and mark_in(value) and shown(value) == "?"):
        return assignment
    if skipped_mark(value):  # a trial skips the probe, so it would print nothing
        return assignment
    device = "gpu" if _GPU_AS_A_CHOICE.search(read_file(shell, shell.file)) else "cuda"
    shell.assume(f"The probe at {shell.place} is taken to give {name}={device}")
    return replace(assignment, value=device)


def enter_batch_job(shell: Shell, text: str, sbatch_words: Sequence[str] = ()) -> dict[str, str]:
    """Set and return the variables that Slurm would give the job. The user's own values win."""

    def not_overridden(values: dict[str, str], source: str) -> Iterator[tuple[str, str]]:
        for name, value in values.items():
            if (own := shell.state.text(name, value)) == value:
                yield name, value
            else:
                shell.assume(f"{name} is taken as {shown(own)}, not as {source.format(value)}")

    header = parse_header(text, sbatch_words)
    shell.is_batch_job |= header.is_batch_job
    found = dict(not_overridden(header.job_variables, "the job's own {}"))
    if shell.is_batch_job:
        folder = shell.state.text("SLURM_SUBMIT_DIR") or shell.state.text("PWD")
        for name, value in {**found, "SLURM_SUBMIT_DIR": folder}.items():
            shell.state.put(name, Variable({0: value}, frozenset("x")))
            shell.findings.from_slurm.add(name)
    if "export" not in parse_header("", sbatch_words).options:  # the caller applies sbatch's own
        exported = parse_export(header.options.get("export", "")).values
        for name, value in not_overridden(exported, "in #SBATCH --export"):
            shell.state.put(name, Variable({0: value}, frozenset("x")))
            found[name] = value
    return found
