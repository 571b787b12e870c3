"""The gate: it answers each request of a gated shell with the bash code to run."""

from __future__ import annotations

import re
import shlex
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...protocols.noted_secrets import SecretNotes
from .files import Files, quoted
from .orders import RefusalError, TrialOrders
from .programs import Programs
from .progress import Progress
from .requests import Answer, Request
from .shells import Shells

_DO_NOTHING = "__rv_words=(builtin true) __rv_copy=/dev/null"


class Gate:
    """One trial's gate. A method `_on_KIND` answers each kind of request in gate.sh."""

    def __init__(self, orders: TrialOrders, hook_orders: Mapping[str, Any], folder: Path) -> None:
        self.progress = Progress(orders)
        self.files = Files(orders, folder)
        self.shells = Shells(folder)
        self._secrets = SecretNotes(Path(orders.skipped_file).parent)
        self._programs = Programs(
            orders, hook_orders, folder, self.files, self.shells, self.progress
        )

    def answer(self, request: Request) -> Answer:
        try:
            self._secrets.learn(map("=".join, request.environment.items()), request.words)
            yield from getattr(self, f"_on_{request.kind}")(request)
        except Exception as error:
            if not isinstance(error, RefusalError):
                traceback.print_exc()
                cause = f"rlvram could not follow {quoted(request.words)}: {error!r}."
                error = RefusalError(cause, "leave that command out of the script.")
            if self.progress.launch:  # verl has started, so the command can simply be skipped
                yield _DO_NOTHING
            else:
                self.progress.refuse(error)

    def _on_program(self, request: Request) -> Answer:
        return self._programs.answer(request, None)

    def _on_program_with_input(self, request: Request) -> Answer:
        for code in self._programs.answer(request, request.words[0]):
            yield f'{{ {code}\n}} <<<"$__rv_input"'

    def _on_file(self, request: Request) -> Answer:
        operator, name = request.words
        if operator == "<":
            name = self.files.to_read(request, name)
        elif not (operator == ">&" and re.fullmatch(r"\d+-?|-", name)):
            name = self.files.to_write(request, name, appends=operator in (">>", "&>>", "<>"))
        yield f"builtin printf %s {shlex.quote(name)}"

    def _on_paths(self, request: Request) -> Answer:
        """Point the operands of `cd` or a file test at the copies."""
        words = list(request.words)
        for at in range(1, len(words)):
            if words[0] in ("cd", "pushd") or re.fullmatch("-[defrswx]", words[at - 1]):
                words[at] = self.files.to_read(request, words[at])
        yield f"__rv_words=({shlex.join(words)})"

    def _on_begin(self, request: Request) -> Answer:
        yield self.shells.beginning(request)

    def _on_eval(self, request: Request) -> Answer:
        text = self.shells.text(" ".join(_operands(request)), request.file_number)
        yield f"__rv_words=(eval {shlex.quote(text)})"

    def _on_trap(self, request: Request) -> Answer:
        words = _operands(request)
        if len(words) < 2 or words[0] in ("-", "-p", "-l"):
            yield f"__rv_words=(trap {shlex.join(request.words)})"
            return
        # These two would fire between the gate's answer and the command that it chose.
        signals = [name for name in words[1:] if name.upper() not in ("DEBUG", "RETURN")]
        text = self.shells.text(words[0], request.file_number)
        yield f"__rv_words=(trap -- {shlex.join([text, *signals])})" if signals else _DO_NOTHING

    def _on_script(self, request: Request) -> Answer:
        name, text = request.words
        self.files.require_script(request, name, is_missing=False)
        yield f"__rv_copy={shlex.quote(str(self.shells.file(name, text, request.file_number)))}"

    def _on_missing(self, request: Request) -> Answer:
        self.files.require_script(request, request.words[0], is_missing=True)
        yield f"builtin echo {shlex.quote(request.words[0])}: No such file or directory >&2"

    def _on_wait(self, request: Request) -> Answer:
        """Once verl runs, wait only for verl: the `kill` that would end a server is skipped."""
        if self.progress.launch and self.progress.launch_ended.wait():
            yield f"builtin return {self.progress.launch_status if request.words else 0}"
        else:
            yield f"builtin wait {shlex.join(request.words)}"


def _operands(request: Request) -> list[str]:
    return request.words[1:] if request.words[:1] == ["--"] else request.words
