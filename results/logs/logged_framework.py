"""Which framework wrote a log, and which of its settings the log shows."""

import re
from collections.abc import Mapping
from typing import Any

from ...frameworks.log_format import LogFormat, Sign, both_ends, cues_in, log_formats
from ...frameworks.log_settings import Settings, option_name

_USUAL_FRAMEWORK = "verl"  # advice uses its words where a log shows no framework
_UNLISTED = ""  # a framework that has no words of its own
# Signs of those. Each row gives way to the listed frameworks' signs of the same sureness.
_GENERAL_SIGNS: tuple[tuple[Sign, str | None, str], ...] = (
    (
        Sign.OWN,
        _UNLISTED,
        "openrlhf/cli/|openrlhf/trainer/|openrlhf.cli.|PolicyModelActor|/nemo_rl/|/skyrl_train/"
        "|/areal/engine/|/torchtitan/train|/torchtune/training/",
    ),
    (
        Sign.FOUNDATION,
        _UNLISTED,
        "/deepspeed/runtime/|/deepspeed/launcher/|/deepspeed/ops/|lightning/",
    ),
    # A main program's traceback would show its framework. That of a Ray worker may not.
    (Sign.HELPER, None, " pid=|ray::|/ray/_private/"),
    (
        Sign.HELPER,
        _UNLISTED,
        ", in <module>|/torch/nn/|/torch/_tensor.py|/torch/autograd/|/torch/optim/"
        "|[rank0]: Traceback",
    ),
)
_FORMATS = log_formats()
_LISTED_SIGNS = [(s, name, text) for name, f in _FORMATS.items() for s, text in f.signs.items()]
_SIGNS = [
    (name, text.encode().split(b"|"))
    for _, name, text in sorted([*_LISTED_SIGNS, *_GENERAL_SIGNS], key=lambda row: row[0])
]

_RESTATED_OPTIONS = "[rlvram: options:]"
_OPTION = re.compile(r"(?<!\S)(--[\w-]{1,60})(?:[ =](?!-)([\w.]{1,24})(?!\S))?")
_COMMAND = re.compile(
    rf"{re.escape(_RESTATED_OPTIONS)}|^\++ |\b(?:python[\d.]*|accelerate launch|torchrun) "
)
_WITH_OPTIONS = [each for each in _FORMATS.values() if each.option_cue]
_OPTION_CUES = [_RESTATED_OPTIONS.encode(), *(each.option_cue for each in _WITH_OPTIONS)]
_USEFUL_OPTIONS = {option_name(words) for each in _WITH_OPTIONS for words in each.words.values()}


class LoggedFramework:
    """Keeps the surest sign of a framework, and the settings of each, that a log has shown."""

    def __init__(self) -> None:
        self._row = len(_SIGNS)
        self._options: dict[str, str] = {}
        self._readers = [f.settings_reader() for f in _FORMATS.values() if f.settings_reader]

    def read(self, block: bytes, distinct: bytes) -> None:
        """Read whole lines. `distinct` holds each of them once, with its digits as 0."""
        self.read_signs(distinct)
        for reader in self._readers:
            reader.read(block, distinct)
        if cues := cues_in(distinct, _OPTION_CUES):
            cued = (both_ends(raw) for raw in block.split(b"\n") if any(c in raw for c in cues))
            commands = filter(_COMMAND.search, (raw.decode(errors="ignore") for raw in cued))
            for option, value in _OPTION.findall("\n".join(commands)):
                if "_" in (name := option_name(option)) and name in _USEFUL_OPTIONS:
                    self._options[name] = value or "true"

    def read_signs(self, text: bytes) -> None:
        text = text.replace(b"\\", b"/")  # for paths on Windows
        for row, (_, signs) in enumerate(_SIGNS[: self._row]):
            if any(sign in text for sign in signs):
                self._row = row
                return

    @property
    def name(self) -> str | None:
        """None if the log shows no framework."""
        return _SIGNS[self._row][0] if self._row < len(_SIGNS) else None

    def settings(self, columns: Mapping[str, Any]) -> Settings:
        shown = [found for each in self._readers if (found := each.overrides()) is not None]
        overrides = {key: each[key] for each in shown for key in each} if shown else None
        name = _USUAL_FRAMEWORK if self.name is None else self.name
        known = _FORMATS.get(name, LogFormat(signs={}))
        return known.settings(name, known.words, columns, self._options, overrides)

    def kept_lines(self) -> list[str]:
        lines = [line for reader in self._readers for line in reader.kept_lines()]
        if options := [f"--{name}={value}" for name, value in self._options.items()]:
            lines.append(" ".join([_RESTATED_OPTIONS, *options]))
        if self._row < len(_SIGNS):
            lines.append(f"[rlvram: sign of the trainer:] {_SIGNS[self._row][1][0].decode()}")
        return lines
