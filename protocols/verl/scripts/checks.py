"""What is refused in a user's script before the queue."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from ...errors import Problem
from ...shell.commands.programs import program_of
from ...shell.unknown import shown
from .reading import Script

_OWN_RAY = (
    "remove it: verl starts a Ray of its own for each run, on all its nodes, and rlvram ends it."
)
_DIRECTLY = "start python3 directly: rlvram asks Slurm for the nodes, and joins them."
# The start of a command, with what it would do and the fix.
_REFUSED_COMMANDS = {
    r"ray (stop|down)": ("would end your other jobs' Ray on the node", _OWN_RAY),
    r"ray (start|up|symmetric-run)": ("would start a Ray that is open to the network", _OWN_RAY),
    r"ray (job submit|submit|exec)": (
        "would train in another Ray, which is not measured",
        "start the command after `--` directly.",
    ),
    r"pkill|killall|scancel": ("could end your other jobs", "remove it: rlvram ends each run."),
    r"srun|sbatch|salloc|ssh|mpirun|mpiexec": ("starts what rlvram cannot follow", _DIRECTLY),
    r"(docker|podman|apptainer|singularity) (exec|run)|enroot start|sudo": (
        "would hide the run's settings and folders from verl",
        "start python3 directly, and name a container or wrapper in the site file.",
    ),
    r"\S+ .*model_merger\S*": (
        "would write into your checkpoints",
        "move it to a script of its own.",
    ),
}
_WRAPPERS = ("timeout", "nohup", "xargs", "env", "uv", "conda")


def command_problems(script: Script) -> Iterator[Problem]:
    """Commands that would reach beyond the run, and files that bash cannot run."""
    for path in script.launch.files:
        if b"\\\r\n" in path.read_bytes():
            cause = "has Windows line ends, with which bash does not continue a line."
            yield Problem(str(path), cause, "convert it, as with dos2unix.")
    checkpoints = script.text("trainer.default_local_dir")
    for words in script.launch.commands:
        place = f"script, `{shown(' '.join(words))[:60]}`"
        lines = _commands_in(words)
        for pattern, (effect, fix) in _REFUSED_COMMANDS.items():
            if any(re.match(rf"({pattern})( |\Z)", line) for line in lines):
                yield Problem(place, f"{effect}.", fix)
        if checkpoints and program_of(words[0]) in ("rm", "mv"):
            folder = script.folder / checkpoints
            if any(_overlap(script.folder / word, folder) for word in words[1:]):
                yield Problem(place, "would change your checkpoints in every run.", "remove it.")


def _commands_in(words: list[str]) -> list[str]:
    """The first words of the command, and of any that it may start."""
    starts = range(len(words)) if program_of(words[0]) in _WRAPPERS else [0]
    return [" ".join([program_of(words[at]), *words[at + 1 : at + 4]]) for at in starts]


def _overlap(one: PurePath, other: PurePath) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)
