"""The one reader of verl's settings in a log, for both `predict` and `diagnose`.

A log shows them in the config that verl prints at its start, in Hydra's report of an error, and in
a command line, such as the one that `set -x` prints.
"""

import ast
import re
import shlex
from contextlib import suppress
from typing import NamedTuple

from ..log_format import LINE_END_BYTES, both_ends, cues_in
from ..printed_dict import PrintedDict
from ..printouts import Printouts
from .keys import ROLLOUT_NAME, SETTINGS
from .log_config import RecoveredConfig, are_alike, contradicts, recover
from .split_loss import LOSS_KEYS

_CONFIG_HEADING = "{'actor_rollout_ref':"
_RESTATED = "[rlvram: overrides:]"  # begins the line that stands for them in a shortened log
_UNKNOWN = "unknown"  # as an override's value, it keeps advice from assuming the default
_MAX_OVERRIDES, _MAX_EMPTY_KEYS = 200, 4
_MAX_CONFIG_LINES, _MAX_COMMAND_CHARACTERS = 20_000, 2**17
_NO_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)

_CUES = (b"actor_rollout_ref", b"overrides:", b"main_ppo")
_DECORATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]| \[repeated \d+x across cluster\].*")
_STRING = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
_BANNER = re.compile(rf"Error executing job with overrides: (\[(?:{_STRING}(?:, )?)*\])")
_TRACE = re.compile(r"(?:[\w\[][^+]{0,60} )?\++ .{0,2000}?\bmain_ppo\S* (?=[^=]{0,2000}=)(.*)")
_PLAIN_VALUE = re.compile(r"[\w.+-]{1,24}")
_COMMAND = re.compile(
    rf"with overrides: \[|{re.escape(_RESTATED)}|(?:^|[\s:])\++ |\bpython[\d.]* |\bmain_ppo\b"
    r"|^\s*actor_rollout_ref\.\S+="
)
_ARGUMENT = re.compile(r"""(?<![\w.~])([\w.]{1,100})=['"]?([\w.+-]{1,24})(?![\w.+/-])""")
_EMPTY_ARGUMENT = re.compile(r"""(?<![\w.~])(\w{1,40}(?:\.\w{1,60}){1,6})=(?=',|'\]|\s|$)""")
_BEARS_ON_ADVICE = re.compile(
    r"(?:actor_rollout_ref|critic|reward_model|data|trainer)\.[\w.]*(?:micro_batch_size(?:_per_gpu)?"
    r"|_offload|offload_policy|_dynamic_bsz|_len_per_gpu|_parallel_size|_utilization|_checkpointing"
    r"|free_cache_engine|max_(?:prompt|response)_length|max_model_len|max_num_seqs|n_gpus_per_node"
    r"|lora.rank|strategy|remove_padding|layered_summon|enforce_eager|save_freq|actor_ckpt_to_keep"
    r"|(?<=trainer\.)total_training_steps|fused_kernels|model_dtype|nnodes|_batched_tokens"
    r"|dataloader_num_workers)"
)
_DECIDING_KEYS = {ROLLOUT_NAME, *(key for s in SETTINGS.values() for key in s.overriding_keys)}
_DECIDING_KEYS |= set(LOSS_KEYS)


class EndedRun(NamedTuple):
    """The part of a log before a run's start, and what it showed of its own settings."""

    end: int  # in the latest block
    config: RecoveredConfig | None
    command: str


class LoggedSettings:
    """Collects verl's settings from a log's lines, in bounded memory.

    `overrides` gives the values that advice needs, even from a config or command that is cut off.
    `config` and `arguments` give all that the log has of its last run's settings.
    """

    def __init__(self, line_end_bytes: int = LINE_END_BYTES) -> None:
        self._line_end_bytes = line_end_bytes
        self._values: dict[str, str] | None = None
        self._empty_keys: list[str] = []
        self._banner = self._trace = ""  # the arguments in the last of each, as printed
        self._printouts = Printouts(_CONFIG_HEADING)
        self._printed: PrintedDict | None = None
        self._recovered: RecoveredConfig | None = None  # of `_printed`, until that grows
        self._first_line = ""
        self.ended_runs: list[EndedRun] = []  # one for each run that the latest block started

    def read(self, block: bytes, distinct: bytes) -> None:
        self.ended_runs, done = [], 0
        has_cues = bool(cues_in(distinct, _CUES))
        if self._printouts.is_following or b"{" in distinct:
            for piece in self._printouts.pieces(block, _MAX_CONFIG_LINES):
                if has_cues and (start := self._printouts.line_start) > done:
                    self._read_commands(block[done:start], done)
                    done = start
                # Ray's summary of lines that it held back starts no run.
                if piece.is_first and piece.is_repeat and piece.text == self._first_line:
                    self._printouts.close()
                    continue
                if piece.is_first:
                    self._start_run(self._printouts.line_start, self._trace)
                    self._printed = PrintedDict(bool(self._printouts.process))
                    self._first_line = piece.text
                if self._printed and not self._printed.is_finished:
                    self._printed.add(piece.text, piece.is_repeat)
                    self._recovered = None
                if not self._printed or self._printed.is_finished:
                    self._printouts.close()
        if has_cues:
            self._read_commands(block[done:], done)

    @property
    def shows_settings(self) -> bool:
        return bool(self._printed or self._banner or self._trace)

    def config(self) -> RecoveredConfig | None:
        if self._printed and not self._recovered:
            self._recovered = recover(self._printed)
            for key, value in self._recovered.values.items():
                if _PLAIN_VALUE.fullmatch(str(value)):
                    self._keep(key, str(value))
        return self._recovered

    def arguments(self) -> list[str]:
        """Those of the last run's command. Empty if the log does not show them all."""
        if (config := self.config()) and contradicts(self._banner or self._trace, config):
            return []  # an earlier run's
        with suppress(*_NO_LITERAL):
            return list(map(str, ast.literal_eval(self._banner)))
        with suppress(ValueError):
            return shlex.split(self._trace[:_MAX_COMMAND_CHARACTERS])
        return []

    def may_repeat(self, earlier: EndedRun) -> bool:
        """Whether the last run may have the settings of an earlier one."""
        if config := self.config():
            if earlier.config:
                return are_alike(earlier.config, config)
            return not contradicts(earlier.command, config)
        command = self._banner or self._trace
        if earlier.config:
            return not contradicts(command, earlier.config)
        return set(_ARGUMENT.findall(earlier.command)) in (set(), set(_ARGUMENT.findall(command)))

    def overrides(self) -> dict[str, str] | None:
        config = self.config()
        if self._values is None:
            return None
        # Without the command, a value that the config has lost need not be verl's default.
        lost = config.lost_keys if config and not (self._banner or self._trace) else ()
        unknown = {key: _UNKNOWN for key in lost if _BEARS_ON_ADVICE.fullmatch(key)}
        return self._values | unknown | dict.fromkeys(self._empty_keys, "")

    def kept_lines(self) -> list[str]:
        if (overrides := self.overrides()) is None:
            return []
        return [" ".join([_RESTATED, *(f"{key}={value}" for key, value in overrides.items())])]

    def _start_run(self, offset: int, trace: str = "") -> None:
        config = self.config()  # advice keeps the values that the new run does not show
        self.ended_runs.append(EndedRun(offset, config, self._banner or self._trace))
        self._banner, self._trace, self._printed, self._recovered = "", trace, None, None
        self._first_line = ""

    def _read_commands(self, block: bytes, offset: int) -> None:
        lines, previous = block.split(b"\n"), b""
        if cued := {raw for raw in set(lines) if any(cue in raw for cue in _CUES)}:
            for raw in lines:
                if raw in cued and raw != previous:
                    self._read_line(raw, offset)
                    previous = raw
                offset += len(raw) + 1

    def _read_line(self, raw: bytes, offset: int) -> None:
        line = _DECORATION.sub("", both_ends(raw, self._line_end_bytes).decode(errors="ignore"))
        if banner := _BANNER.search(line):
            config = self.config()
            if contradicts(banner[1], config) if config else self._banner not in ("", banner[1]):
                self._start_run(offset)
            self._banner = banner[1]
        elif trace := _TRACE.match(line):
            # Where standard error was appended to standard output, a run's command comes last.
            if not (config := self.config()) or contradicts(trace[1], config):
                self._start_run(offset)
            self._trace = trace[1]
        if (b"actor_rollout_ref" in raw or b"overrides:" in raw) and _COMMAND.search(line):
            self.config()  # its values came first
            self._read_command(line)

    def _read_command(self, command: str) -> None:
        self._values = self._values or {}
        for key, value in _ARGUMENT.findall(command):
            self._keep(key, value)
        # A key stays empty unless a later override, or a later command, gives it a value.
        empty_at = {found[1]: found.start() for found in _EMPTY_ARGUMENT.finditer(command)}
        keys = sorted(empty_at if _RESTATED in command else {*self._empty_keys, *empty_at})
        still_empty = [key for key in keys if command.rfind(f"{key}=") == empty_at.get(key, -1)]
        self._empty_keys = still_empty[:_MAX_EMPTY_KEYS]

    def _keep(self, key: str, value: str) -> None:
        values = self._values = self._values or {}
        if len(key) <= 100 and (key in _DECIDING_KEYS or _BEARS_ON_ADVICE.fullmatch(key)):
            values.pop(key, None)  # which key wins can depend on the order
            if len(values) < _MAX_OVERRIDES:
                values[key] = value
