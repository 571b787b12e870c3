"""Learn a run's secrets, and take them out of what it wrote before its evidence is sealed.

No rule finds every secret in a log, so these files also stay readable only by their owner.
"""

import json
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...monitors.process_tree import ProcessTree
from ...protocols.noted_secrets import NOTED, SecretNotes, remember_noted
from ...protocols.secrets import HIDDEN, hidden_data, known_secrets, remember
from ...results.store.files import PRIVATE, read_whole, replace_file
from ...results.store.records import LOG, PROBES, PROOF, SETTINGS, SKIPPED

_MAX_SCRIPTS, _MAX_SCRIPT_BYTES = 20, 2**18
_SCRIPT_SUFFIXES = ("", ".sh", ".bash", ".sbatch", ".slurm", ".env", ".yaml", ".yml")
_SOURCED = re.compile(r"""(?:^|[\s;])(?:source|\.|bash|sh) +([^\n;|&<>]+)""")
_FOLDER_VARIABLE = re.compile(r"""^.*(?:\)|\}|\$\w+)"?/""")
_POSITIONAL = re.compile(r"\$(?:([1-9])|\{([1-9])(?::?[-?][^}\n]*)?\})")
_TRACED_ASSIGNMENT = re.compile(rb"\n\++ (?:export )?([A-Z_0-9]{1,100}=[^\n]{1,2000})")  # set -x
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
_PAUSE_GROWTH = 1.2  # a script starts most of its programs early
_LAST_LOOK_SECONDS = 1.0


class SecretWatch:
    """Learns the secrets in the variables and arguments of the run's live processes.

    It has its own thread, because reading a process that is stuck in the GPU driver can block.
    """

    def __init__(self, folder: Path) -> None:
        self._notes, self._processes = SecretNotes(folder), ProcessTree(os.getpid())
        self._notes.create()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def end(self, wait: bool) -> None:
        """Look one last time. Call this before the run's remaining processes are ended."""
        self._ending.set()
        if wait:
            self._thread.join(_LAST_LOOK_SECONDS)

    def _watch(self) -> None:
        pause_seconds, is_last = _FIRST_PAUSE_SECONDS, False
        seen: set[int] = set()
        while not is_last:
            is_last = self._ending.wait(pause_seconds)
            pause_seconds = min(pause_seconds * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)
            for pid in self._processes.members():  # known ones too: `exec` brings new variables
                with suppress(OSError):
                    files = read_whole(f"/proc/{pid}/environ"), read_whole(f"/proc/{pid}/cmdline")
                    if hash(files) not in seen:
                        seen.add(hash(files))
                        variables, command = (os.fsdecode(f).strip("\0").split("\0") for f in files)
                        self._notes.learn(variables, command)


def remember_scripts(words: Sequence[str], cwd: Path) -> None:
    """Learn the secrets in the shell scripts among these words, and in those that they name."""
    paths = [cwd / word for word in words if len(word) < 1000]
    scripts: list[Path] = []
    for path in paths:
        with suppress(OSError, ValueError):
            if len(scripts) >= _MAX_SCRIPTS or path in scripts:
                continue
            has_suffix = path.suffix in _SCRIPT_SUFFIXES
            if has_suffix and path.is_file() and 0 < path.stat().st_size <= _MAX_SCRIPT_BYTES:
                scripts.append(path)
                text = path.read_text(errors="replace")
                named = [at for at, word in enumerate(words) if cwd / word == path]
                command = words[named[0] :] if named else []
                remember(text, _with_arguments(text, command))
                for rest in _SOURCED.findall(text):
                    # A folder that is a variable is taken to be the script's own.
                    word = _FOLDER_VARIABLE.sub("", rest.replace("$HOME", "~")).partition(" ")[0]
                    name = os.path.expanduser(word.strip("\"'"))  # noqa: PTH111 - it never raises
                    paths += [cwd / name, path.parent / name]


def remove_secrets(folder: Path) -> None:
    """Clean a run's log and records. A file that cannot be rewritten stays as it is."""
    remember_noted(folder)
    cleaners = {SETTINGS: _clean_records, SKIPPED: _clean_records, LOG: _clean_log}
    cleaners |= {PROBES: _clean_quoted_errors, PROOF: _clean_quoted_errors}
    for name, clean in cleaners.items():
        with suppress(OSError):
            if (folder / name).is_file():
                clean(folder / name)
    with suppress(OSError):
        (folder / NOTED).unlink()


def _with_arguments(text: str, command: Sequence[str]) -> str:
    """The script with its arguments filled in, so that `API_KEY=$1` reveals a secret."""
    arguments = {str(number): word for number, word in enumerate(command)}
    return _POSITIONAL.sub(lambda found: arguments.get(found[1] or found[2], found[0]), text)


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


def _clean_quoted_errors(path: Path) -> None:
    """Hide the secrets in the errors that a record quotes. Its figures must stay as they are."""

    def clean(line: bytes) -> bytes:
        with suppress(ValueError, TypeError):  # torn by a kill
            record = json.loads(line)
            quoted = {
                key: hidden_data(record[key]) for key in ("reason", "detail") if key in record
            }
            if (cleaned := record | quoted) != record:
                return f"{json.dumps(cleaned)}\n".encode()
        return line

    lines = path.read_bytes().splitlines(keepends=True)
    if (cleaned_lines := list(map(clean, lines))) != lines:
        replace_file(path, b"".join(cleaned_lines), PRIVATE)


def _clean_log(path: Path) -> None:
    """Hide the known secrets in a log, except any whose removal would change its diagnosis."""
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
    from ...results.logs.scanner import LogScanner  # slow to load, and rarely needed here

    scanner = LogScanner()
    scanner.feed(log)
    return [(found.kind, found.stage) for found in map(scanner.diagnosis, (0, 1))]
