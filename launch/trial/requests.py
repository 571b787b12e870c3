"""Receive the requests of gated shells through named pipes. gate.sh is the other end."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PLACE_VARIABLE = "RLVRAM_TRIAL_PLACE"
Answer = Iterator[str]  # yields one piece of bash, and may go on once the shell has it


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
