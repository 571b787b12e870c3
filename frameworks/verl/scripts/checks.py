"""What is refused in a user's script before the queue."""

from collections.abc import Iterator

from ....protocols.errors import Problem
from ....protocols.secrets import hidden_words
from ....shell.trial.rule import Action, allow_fix
from ....shell.trial.words import is_python
from ....shell.unknown import shown
from .reading import Script, Start, own_action
from .skipped import dependency_problems

_DIRECTLY = "start python3 directly: rlvram asks Slurm for the nodes, and joins them."
_CONTAINER = (
    "would hide the run's settings and folders from verl",
    "start python3 directly, and name the image as `container` in the site file.",
)
# The first word of a wrapper around the launch -> what it would do, and the fix.
_REFUSED_WRAPPERS = {
    **dict.fromkeys(("docker", "podman", "enroot"), _CONTAINER),
    "sudo": ("would hide the run's settings from verl", "start python3 without it."),
    **dict.fromkeys(
        ("ssh", "mpirun", "mpiexec", "salloc", "torchrun", "accelerate"),
        ("would run it where rlvram cannot follow", _DIRECTLY),
    ),
    "sbatch": ("would submit a job of its own", "give rlvram the file that is submitted."),
}


def command_problems(script: Script) -> Iterator[Problem]:
    """Refuse files that bash or a trial cannot run, and skipped commands that verl needs."""
    for path in script.launch.files:
        if b"\\\r\n" in path.read_bytes():
            cause = "has Windows line ends, with which bash does not continue a line."
            yield Problem(str(path), cause, "convert it, as with dos2unix.")
    problems = list(map(_wrapper_problem, script.trial.starts))
    # One start that works is enough. The others are then meant for other machines or setups.
    if problems and all(problems):
        yield from dict.fromkeys(filter(None, problems))
    else:
        yield from dependency_problems(script)


def _wrapper_problem(start: Start) -> Problem | None:
    setting = start.call.setting
    verdict, place = setting.verdict, f"script, {start.call.place}"
    for wrapper in setting.wrappers:
        refusal = _REFUSED_WRAPPERS.get(wrapper.split()[0])
        if wrapper == "srun with these options":
            wrapper, refusal = "srun with a container", _CONTAINER
        if refusal:
            return Problem(place, f"starts verl through {wrapper}, which {refusal[0]}.", refusal[1])
    if not verdict or own_action(start) in (Action.LAUNCH, Action.ALLOWED):
        return None
    if own_action(start) is Action.SKIP and is_python(start.call.words[0]):
        cause = (
            f"gives verl's keys to {shown(start.entry)}, which does not show that it is a trainer."
        )
        return Problem(place, cause, f"if it is one, {allow_fix(verdict.allow)}")
    command = " ".join(hidden_words(map(shown, verdict.words)))[:60]
    if verdict.action is Action.ALLOWED:
        cause = f"starts verl inside the allowed `{command}`, of which a trial would skip nothing."
        return Problem(place, cause, "allow only the commands in it that verl needs.")
    return Problem(place, f"starts verl through `{command}`, which a trial skips.", _DIRECTLY)
