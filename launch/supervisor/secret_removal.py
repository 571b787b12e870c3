"""Take secrets out of what a run wrote, before its evidence is sealed.

No rule finds every secret in a log. So these files also stay readable by their owner alone.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...protocols.noted_secrets import NOTED, remember_noted
from ...protocols.secrets import HIDDEN, hidden_data, known_secrets, remember
from ...results.logs.scanner import LogScanner
from ...results.store.files import PRIVATE, replace_file
from ...results.store.records import LOG, SETTINGS, SKIPPED

_MAX_SCRIPTS, _MAX_SCRIPT_BYTES = 20, 2**18
_SCRIPT_SUFFIXES = ("", ".sh", ".bash", ".sbatch", ".slurm", ".env", ".yaml", ".yml")
_SOURCED = re.compile(r"""(?:^|[\s;])(?:source|\.|bash|sh) +([^\n;|&<>]+)""")
_FOLDER_VARIABLE = re.compile(r"""^.*(?:\)|\}|\$\w+)"?/""")
_POSITIONAL = re.compile(r"\$(?:([1-9])|\{([1-9])(?::?[-?][^}\n]*)?\})")
_TRACED_ASSIGNMENT = re.compile(rb"\n\++ (?:export )?([A-Z_0-9]{1,100}=[^\n]{1,2000})")  # set -x


def remember_scripts(words: Sequence[str], cwd: Path) -> None:
    """Learn the secrets in the shell scripts among these words, and in those that they name."""
    paths = [cwd / word for word in words if len(word) < 1000]
    scripts: list[Path] = []
    for path in paths:
        with suppress(OSError, ValueError):
            if len(scripts) < _MAX_SCRIPTS and path not in scripts and _may_be_script(path):
                scripts.append(path)
                text = path.read_text(errors="replace")
                named = [at for at, word in enumerate(words) if cwd / word == path]
                command = words[named[0] :] if named else []
                remember(text, _with_arguments(text, command))
                for rest in _SOURCED.findall(text):
                    name = os.path.expanduser(_first_file(rest))  # noqa: PTH111 - it never raises
                    paths += [cwd / name, path.parent / name]


def remove_secrets(folder: Path) -> None:
    """A file that cannot be rewritten stays as it is, and private."""
    remember_noted(folder)
    for name, clean in (SETTINGS, _clean_records), (SKIPPED, _clean_records), (LOG, _clean_log):
        with suppress(OSError):
            if (folder / name).is_file():
                clean(folder / name)
    with suppress(OSError):
        (folder / NOTED).unlink()


def _with_arguments(text: str, command: Sequence[str]) -> str:
    """The script with its arguments filled in, so that `API_KEY=$1` gives a secret away."""
    arguments = {str(number): word for number, word in enumerate(command)}
    return _POSITIONAL.sub(lambda found: arguments.get(found[1] or found[2], found[0]), text)


def _may_be_script(path: Path) -> bool:
    is_named_so = path.suffix in _SCRIPT_SUFFIXES
    return is_named_so and path.is_file() and 0 < path.stat().st_size <= _MAX_SCRIPT_BYTES


def _first_file(arguments: str) -> str:
    """A folder that a variable names is taken for the script's own."""
    return _FOLDER_VARIABLE.sub("", arguments.replace("$HOME", "~")).partition(" ")[0].strip("\"'")


def _clean_records(path: Path) -> None:
    path.chmod(PRIVATE)
    lines = path.read_bytes().splitlines(keepends=True)
    cleaned = list(map(_clean_record, lines))
    if cleaned != lines:
        replace_file(path, b"".join(cleaned), PRIVATE)


def _clean_record(line: bytes) -> bytes:
    try:
        record = json.loads(line)
    except ValueError:  # torn by a kill
        return line
    remember(record)
    cleaned = hidden_data(record)
    return line if cleaned == record else f"{json.dumps(cleaned)}\n".encode()


def _clean_log(path: Path) -> None:
    """Only known values go, and each only if the log still gives the same label."""
    log = cleaned = path.read_bytes()
    remember(*map(os.fsdecode, set(_TRACED_ASSIGNMENT.findall(b"\n" + log))))
    secrets = [secret for secret in map(os.fsencode, known_secrets()) if secret in log]
    if not secrets:
        return
    for secret in secrets:
        cleaned = cleaned.replace(secret, HIDDEN.encode())
    if _causes(cleaned) != (causes := _causes(log)):
        cleaned = log
        for secret in secrets:
            if _causes(without := cleaned.replace(secret, HIDDEN.encode())) == causes:
                cleaned = without
    replace_file(path, cleaned, PRIVATE)


def _causes(log: bytes) -> list[tuple[str, str | None]]:
    scanner = LogScanner()
    scanner.feed(log)
    return [(found.kind, found.stage) for found in map(scanner.diagnosis, (0, 1))]
