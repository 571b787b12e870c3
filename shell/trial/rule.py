"""Decide what a trial does with a command. The script reader and the gate share this rule."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from ...protocols.secrets import hidden_words
from .effects import only_deletes
from .reading import is_system_utility_name, only_reads
from .words import SHELLS, all_options, is_python, program_name, python_call
from .wrappers import innermost, unwrap

LOG_SUFFIXES = (".log", ".out", ".err")  # such a file is never an input of the trainer
LOCAL_ADDRESS = re.compile(r"\b(localhost|127\.0\.0\.1|0\.0\.0\.0)\b")
CODE_CHARACTERS = 2**16  # how much of a program's file is looked at
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
SHELL_SHEBANG = re.compile(r"#!.*\b(ba|da|z)?sh\b")
_WITH_SUBCOMMANDS = re.compile(
    r"ray|git|pip3?|uv|conda|(micro)?mamba|hf|huggingface-cli|wandb|swanlab|docker|aws|gsutil"
    r"|apt(-get)?|modelscope|vllm|apptainer|singularity|hdfs|tmux"
)


class LaunchSigns(NamedTuple):
    """How a framework's launch is told from a script's other commands."""

    entry: re.Pattern[str]  # the name of a module or file that trains
    other_entry: re.Pattern[str]  # the name of one that takes the same keys but does not train
    key: re.Pattern[str]  # the start of an argument that only this framework takes
    trainer_code: re.Pattern[str]  # code by which a user's own program starts the trainer
    are_overrides: Callable[[Sequence[str]], bool]  # whether a file's words are only arguments


class Action(Enum):
    """What a trial does with a command. A wrapper gets the action of the command inside it."""

    LAUNCH = "launch"  # it starts the trainer
    READ = "read"  # it runs, as it changes nothing
    SCRIPT = "script"  # it is a shell script, and each of its commands is judged
    ALLOWED = "allowed"  # it runs unchecked, because --allow names it
    SKIP = "skip"


def judge(
    words: Sequence[str], signs: LaunchSigns, allow: Sequence[str], stdin: str | None, code: str
) -> Action:
    """Choose the action for a program. `code` is the start of its `code_file`, if that exists."""
    wrapped = unwrap(words)
    if wrapped and not wrapped.is_hidden:
        action = judge(wrapped.command, signs, allow, stdin, code)
    elif _is_launch(words, signs, code):
        action = Action.LAUNCH
    elif is_system_utility_name(words[0]) and code.startswith("#!"):  # the user's own
        action = Action.SCRIPT if SHELL_SHEBANG.match(code) else Action.SKIP
    elif only_reads(words, stdin):
        action = Action.READ
    elif is_script(words, code):
        action = Action.SCRIPT
    else:
        action = Action.READ if allow and _asks_a_local_server(words) else Action.SKIP
    if action in (Action.SKIP, Action.SCRIPT) and is_allowed(words, allow):
        return Action.ALLOWED
    return action


def code_file(words: Sequence[str]) -> str:
    """Name the file with the code that a command runs. A name with no slash is on the PATH."""
    if not is_python(words[0]):
        return words[0]
    first, second = [*python_call(words)[1], "", ""][:2]
    name = f"{second.replace('.', '/')}.py" if first == "-m" else first
    return name if "/" in name else f"./{name}"


def _is_launch(words: Sequence[str], signs: LaunchSigns, code: str) -> bool:
    """Whether Python runs a known entry point, or a program of the user's that trains."""
    if is_python(words[0]):
        rest = python_call(words)[1]
        rest = rest[1:] if rest[:1] == ["-m"] else rest
    elif words[0].endswith(".py") or re.match(r"#!.*python", code):
        rest = list(words) if program_name(words[0]) not in ("ray", "torchrun") else []
    else:
        rest = []
    if not rest or rest[0].startswith(("-", "torch.")) or signs.other_entry.search(rest[0][-200:]):
        return False
    is_unseen = not re.sub(r"\A#!.*", "", code)
    has_keys = any(map(signs.key.match, rest[1:]))
    is_own_entry = has_keys and (is_unseen or signs.trainer_code.search(code))
    return bool(signs.entry.search(rest[0][-200:]) or is_own_entry)


def is_script(words: Sequence[str], code: str = "") -> bool:
    """Whether a command is a shell script to follow. One on the PATH counts as a program."""
    name = program_name(words[0])
    if name in SHELLS or name.endswith(_SCRIPT_SUFFIXES):
        return True
    is_installed = "/" not in words[0] or _WITH_SUBCOMMANDS.fullmatch(name)
    return not (is_installed or is_python(name)) and bool(SHELL_SHEBANG.match(code))


def takes_code_from_input(words: Sequence[str]) -> bool:
    """Whether Python reads its code from standard input, which `judge` then needs."""
    if not is_python(words[0]) or only_reads(words):
        return False
    return python_call(words)[1][:1] in ([], ["-"])


def is_allowed(words: Sequence[str], allow: Sequence[str]) -> bool:
    spellings = (list(words), [program_name(words[0]), *words[1:]])
    entries = map(shlex.split, allow)
    return any(entry and each[: len(entry)] == entry for entry in entries for each in spellings)


def allow_words(words: Sequence[str]) -> str:
    """Suggest a value for --allow that covers this command and few others."""
    wrapped = unwrap(words)
    words = list(words) if wrapped and wrapped.is_hidden else innermost(words)
    name, count = program_name(words[0]), len(words)
    if is_python(words[0]):
        rest = python_call(words)[1]
        count -= len(rest) - (2 if rest[:1] in (["-m"], ["-c"]) else 1)
    elif (_WITH_SUBCOMMANDS.fullmatch(name) and name != "git") or name in SHELLS:
        count = 2
    pairs = zip(words[:count], hidden_words(words))
    known = takewhile(lambda pair: "\0" not in pair[0] and pair[0] == pair[1], list(pairs)[1:])
    return shlex.join([name, *(word for word, _ in known)])


def allow_fix(allow: str, also_runs: Sequence[str] = ()) -> str:
    """Word the advice to use --allow. `also_runs` is another command that it would let run."""
    is_plain_in_double_quotes = "'" in allow and not re.search(r'["$`\\!]', allow)
    option = f'"{allow}"' if is_plain_in_double_quotes else shlex.quote(allow)
    option = f"--allow '{option}'" if option == allow else f"--allow {option}"
    by_hand = "run it once yourself, or give the trainer that value directly:"
    if only_deletes(shlex.split(allow)):
        return f"{by_hand} {option} would delete in every trial."
    if also_runs:
        return f"{by_hand} {option} would also run `{shlex.join(hidden_words(also_runs))[:80]}`."
    return f"add {option} (in a protocol, script_allow), which runs it in every trial."


def _asks_a_local_server(words: Sequence[str]) -> bool:
    """Whether `curl` or `nc` only checks that a server on this machine is up."""
    name = program_name(words[0])
    options, operands = all_options(words[1:], "-o -m -w --max-time --connect-timeout --noproxy")
    is_local = bool(operands) and re.match(rf"(https?://)?{LOCAL_ADDRESS.pattern}", operands[0])
    if name == "nc":
        return bool(is_local) and ("-z", "") in options
    harmless = "-s -S -f -I -m -w --silent --fail --head --max-time --connect-timeout --noproxy"
    only_gets = all(each[0] in harmless.split() or each == ("-o", "/dev/null") for each in options)
    return name == "curl" and bool(is_local) and only_gets and len(operands) == 1
