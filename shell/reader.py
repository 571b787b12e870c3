"""Read a script from its file, with clear refusals."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..protocols.errors import InputError, Problem
from .commands.machine import enter_batch_job
from .expansion.words import fields
from .files import read_file
from .interpreter import Interpreter
from .shell import Findings, Trial
from .state import State, Variable, new_process
from .syntax_tree import parse
from .tokens import ShellError
from .trial.rule import LaunchSigns


def read_shell_script(
    path: Path,
    environment: Mapping[str, str],
    arguments: Sequence[str],
    signs: LaunchSigns,
    steps: float,
    trial: Trial | None,
) -> Findings:
    """Follow `bash PATH ARGUMENTS`. `steps` is the work that earlier readings have spent."""
    state = new_process(environment, State([{"PWD": Variable({0: str(Path.cwd())})}]))
    state.scopes[0]["0"] = Variable({0: str(path.absolute())})
    state.arguments = list(arguments)
    shell = Interpreter(state, path.absolute(), signs, trial)
    shell.findings.steps = steps
    text = read_file(shell, path)
    try:
        commands = parse(text, 1).parts
        words = [word for command in commands for word in command.words or [""]]
        if signs.are_overrides(words):
            shell.findings.only_words = [each for word in words for each in fields(shell, word)]
        else:
            shell.findings.slurm_variables = enter_batch_job(shell, text)
            shell.subshell(lambda: shell.run_text(text, shell.script))
    except (ShellError, RecursionError) as error:
        fault = error if isinstance(error, ShellError) else ShellError("nests too deeply")
        file = path if shell.file == shell.script else shell.file
        place = f"{file}, line {fault.line or shell.line or 1}"
        raise InputError(Problem(place, f"{fault.cause}.", fault.fix)) from None
    return shell.findings
