"""Start the gated shells, and receive their requests through named pipes. See also gate.sh."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ...shell.tokens import ShellError
from ...shell.trial.words import SHELLS, program_name
from .orders import RefusalError
from .rewrite import rewritten

PLACE_VARIABLE = "RLVRAM_TRIAL_PLACE"
Answer = Iterator[str]  # yields one piece of bash, and may go on once the shell has it
LOG_DESCRIPTOR = 198
HOLD_DESCRIPTOR = 199  # every gated shell holds this pipe, so it closes when all have ended
OWN_NAMES = "__rv_"  # the start of every name in gate.sh
_EXPORTED_FUNCTION = re.compile(r"BASH_FUNC_(.+)(%%|\(\))")
_LOGIN = """
    if [[ -f /etc/profile ]]; then source /etc/profile; fi
    for __rv_each in ~/.bash_profile ~/.bash_login ~/.profile; do
        if [[ -f $__rv_each ]]; then source "$__rv_each"; break; fi
    done
"""


@dataclass(frozen=True)
class Request:
    """One question, with the folder and the environment of the shell that asks."""

    kind: str
    words: list[str]
    folder: str
    environment: dict[str, str]
    file_number: int  # of the script that holds the command
    is_tested: bool  # the script branches on the command's status

    @property
    def place(self) -> int:
        """0 on the node, or the number of the script's container."""
        return int(self.environment.get(PLACE_VARIABLE, 0))


def serve(folder: Path, answer: Callable[[Request], Answer]) -> None:
    """Answer in the background, each request in a thread of its own, since some must wait."""
    (folder / "asks").mkdir()
    os.mkfifo(folder / "requests")
    requests = os.fdopen(os.open(folder / "requests", os.O_RDWR))  # so that it never ends

    def reply(pipe: Path) -> None:
        with suppress(FileNotFoundError, BrokenPipeError):  # the trial, or that shell, has ended
            for code in answer(_read_request(pipe.with_suffix(".words"))):
                with pipe.open("wb") as file:
                    pipe.unlink()  # the shell's next request has the same name
                    file.write(os.fsencode(code))

    def listen() -> None:
        for name in requests:
            pipe = folder / "asks" / name.strip()
            threading.Thread(target=reply, args=[pipe], daemon=True).start()

    threading.Thread(target=listen, daemon=True).start()


def stop_serving(folder: Path) -> None:
    """Remove the folder of pipes, so that any shell which still asks exits."""
    shutil.rmtree((folder / "asks").rename(folder / "asked"), ignore_errors=True)


def _read_request(path: Path) -> Request:
    folder, site, count, *rest = os.fsdecode(path.read_bytes()).split("\0")
    kind, *words = rest[: int(count)]
    pairs = (entry.partition("=") for entry in rest[int(count) :] if entry)
    environment = {name: value for name, _, value in pairs}
    number, is_tested = int(site.removesuffix("t")), site.endswith("t")
    return Request(kind, words, folder.removesuffix("\n"), environment, number, is_tested)


class Shells:
    """Makes the commands and the code with which bash runs a script through the gate."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: dict[int, list[str]] = {0: []}  # BASH_SOURCE, by file number
        self._numbers = count(1)
        shutil.copy(Path(__file__).with_name("gate.sh"), folder)

    def program(self, words: Sequence[str], place: int) -> list[str]:
        """Build a shell that asks the gate about one program. Its stderr must be the log."""
        body = f'exec {LOG_DESCRIPTOR}>&2 2>"$__rv_folder/output"; __rv_program "$@"'
        return self._bash(place, body, ["bash", *words])

    def script(self, words: Sequence[str], place: int) -> list[str]:
        """Build the gated shell that replaces `bash FILE`, `bash -c TEXT` or `./FILE`."""
        is_shell = program_name(words[0]) in SHELLS
        options, letters, rest = _shell_options(words[1:]) if is_shell else ([], "", list(words))
        start = '__rv_ask begin; eval "$__rv_beginning"; '
        if "l" in letters:
            start += rewritten(_LOGIN, 0)
        if "n" in letters or "--version" in words[1:2]:
            return ["true"]
        if "c" in letters and rest:
            load, arguments = f"__rv_ask eval {shlex.quote(rest[0])}", rest[1:] or [words[0]]
        elif "s" in letters or not rest:
            load, arguments = '__rv_ask eval "$(cat)"', [words[0], *rest]
        else:
            load, arguments = '__rv_load "$0"; [[ -f $__rv_copy ]] || exit 127', rest
            load += '; __rv_words=(eval "$(<"$__rv_copy")")'
        keep = '__rv_start=("${__rv_words[@]}")'
        body = f'{start}{load}; {keep}; {"".join(options)}"${{__rv_start[@]}}"'
        return self._bash(place, body, arguments)

    def _bash(self, place: int, body: str, arguments: Sequence[str]) -> list[str]:
        """Start bash with -p, so that only `beginning` loads BASH_ENV and exported functions."""
        gate = shlex.quote(str(self._folder / "gate.sh"))
        text = f"set +p; source {gate}; export {PLACE_VARIABLE}={place}; {body}"
        return ["/bin/bash", "-p", "-c", text, *arguments]

    def beginning(self, request: Request) -> str:
        """Rewrite the code that bash loads at its start: exported functions and BASH_ENV."""
        lines = ["__rv_source_0=()"]
        for variable, text in request.environment.items():
            if found := _EXPORTED_FUNCTION.fullmatch(variable):
                definition = f"{found[1]} {text}"
                lines.append(definition if OWN_NAMES in text else self.text(definition, 0))
        if start_file := request.environment.get("BASH_ENV"):
            name = shlex.quote(start_file)
            lines.append(self.text(f"if [[ -f {name} ]]; then source {name}; fi", 0))
        # The shell runs this later, since here its declarations would be local to __rv_ask.
        return "__rv_beginning=" + shlex.quote("\n".join(lines))

    def text(self, text: str, file_number: int, name: str = "") -> str:
        try:
            return rewritten(text, file_number)
        except (ShellError, RecursionError) as error:
            cause = error.cause if isinstance(error, ShellError) else "nests too deeply"
            what = name or f"The code `{text[:60]}`"
            raise RefusalError(f"{what} {cause}.", "check it with bash -n.") from None

    def file(self, name: str, text: str, caller: int) -> Path:
        """Write a rewritten copy of a script, in which BASH_SOURCE still names the original."""
        number = next(self._numbers)
        self._sources[number] = [name, *self._sources[caller]]
        names = f"__rv_source_{number}=({shlex.join(self._sources[number])}); "
        path = self._folder / f"script-{number}"
        code = names + self.text(f"{text}\n", number, name)
        path.write_text(code, encoding="utf-8", errors="surrogateescape")
        return path


def _shell_options(words: Sequence[str]) -> tuple[list[str], str, list[str]]:
    """Split bash's arguments into commands that set its options, their letters, and the rest."""
    commands, letters, rest = [], "", list(words)
    while rest and re.match(r"[-+].", rest[0]):
        word = rest.pop(0)
        if word == "--":
            break
        sign, own = word[0], "l" if word == "--login" else "" if word[1] == "-" else word[1:]
        letters += own
        for letter in own:
            name = shlex.quote(rest.pop(0)) if letter in "oO" and rest else ""
            if letter == "O":
                commands.append(f"shopt -{'s' if sign == '-' else 'u'} {name}; ")
            elif letter in "aefuCE" or (letter == "o" and name not in ("xtrace", "verbose")):
                commands.append(f"set {sign}{letter} {name}; ")
    return commands, letters, rest
