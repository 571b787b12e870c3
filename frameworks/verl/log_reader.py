"""The one reader of verl's settings in a log, for both `predict` and `diagnose`.

A log shows them in the config that verl prints at its start, in Hydra's report of an error, and in
a command line, such as the one that `set -x` prints.
"""

import ast
import re
import shlex
from contextlib import suppress
from typing import Any

from ..log_format import LINE_END_BYTES, PROCESS_MARK, both_ends, cues_in
from .keys import ROLLOUT_NAME, SETTINGS
from .split_loss import LOSS_KEYS

STEP_LINE = r"step:(\d{1,9}) - "
CONFIG_START = "{'actor_rollout_ref': {"
_RESTATED = "[rlvram: overrides:]"  # begins the line that stands for them in a shortened log
_MAX_OVERRIDES, _MAX_EMPTY_KEYS = 200, 4
_MAX_CONFIG_LINES, _MAX_CONFIG_CHARACTERS, _MAX_CONFIG_DEPTH = 20_000, 2**21, 20
_MAX_COMMAND_CHARACTERS = 2**17
_NO_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)

_CUES = (b"actor_rollout_ref", b"overrides:", b"main_ppo")
_DECORATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]| \[repeated \d+x across cluster\].*")
_BANNER = re.compile(r"Error executing job with overrides: (\[.*\])")
_TRACE = re.compile(r"\++ .{0,2000}?\bmain_ppo\S* (.*)")
_COMMAND = re.compile(
    rf"with overrides: \[|{re.escape(_RESTATED)}|(?:^|[\s:])\++ |\bpython[\d.]* |\bmain_ppo\b"
    r"|^\s*actor_rollout_ref\.\S+="
)
_ARGUMENT = re.compile(r"""(?<![\w.~])([\w.]{1,100})=['"]?([\w.+-]{1,24})(?![\w.+/-])""")
_EMPTY_ARGUMENT = re.compile(r"""(?<![\w.~])(\w{1,40}(?:\.\w{1,60}){1,6})=(?=',|'\]|\s|$)""")
# A line that is indented or is all one string, and one that lost its indent or gained a prefix.
_CONFIG_LINE = re.compile(
    r"""(?: +|(?='[^']*'[\]},]*$))((?:['"{\[]|(?:-?[\d.]+|True|False|None)[,\]]).*)"""
)
_SHIFTED_CONFIG_LINE = re.compile(
    r"""[^'"{}]*?(?<!\S)('\w+': .*[,}'"]|(?:'[^']*'|[\d.]+)\]+\}[\]},]*)\s*$"""
)
_CONFIG_TOKEN = re.compile(
    r"""'(?P<key>\w+)': (?:(?P<opens>\{)|(?P<quote>'?)(?P<value>[\w.+-]{1,24})(?P=quote)(?=[,}]))"""
    r"""|'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|(?P<brace>[{}])"""
)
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


class LoggedSettings:
    """Collects verl's settings from a log's lines, in bounded memory.

    `overrides` gives the values that advice needs, even from a config or command that is cut off.
    `config` and `arguments` give all of the last run's settings, but only if they are whole.
    """

    def __init__(self, line_end_bytes: int = LINE_END_BYTES) -> None:
        self._line_end_bytes = line_end_bytes
        self._values: dict[str, str] | None = None
        self._empty_keys: list[str] = []
        self._banner = self._trace = ""  # the arguments in the last of each, as printed
        self.config_lines: list[str] = []
        self._sections: list[str] = []  # those of the config that are still open
        self._process, self._column = "", 0  # who prints the config, and after how long a prefix
        self._lines_left = self._characters_left = 0

    def read(self, block: bytes, distinct: bytes) -> None:
        if not (self._sections or cues_in(distinct, _CUES)):
            return
        lines, previous = block.split(b"\n"), b""
        cued = {raw for raw in set(lines) if any(cue in raw for cue in _CUES)}
        for raw in lines:
            if self._sections or (raw in cued and raw != previous):
                self._read_line(raw)
                previous = b"" if self._sections else raw

    @property
    def shows_settings(self) -> bool:
        return bool(self.config_lines or self._banner or self._trace)

    def config(self) -> dict[str, Any] | None:
        with suppress(*_NO_LITERAL):
            tree = ast.parse("\n".join(self.config_lines), mode="eval")
            return dict(ast.literal_eval(_NamesAsText().visit(tree)))
        return None

    def arguments(self) -> list[str]:
        with suppress(*_NO_LITERAL):
            return list(map(str, ast.literal_eval(self._banner)))
        with suppress(ValueError):
            return shlex.split(self._trace[:_MAX_COMMAND_CHARACTERS])
        return []

    def overrides(self) -> dict[str, str] | None:
        return None if self._values is None else self._values | dict.fromkeys(self._empty_keys, "")

    def kept_lines(self) -> list[str]:
        if (overrides := self.overrides()) is None:
            return []
        return [" ".join([_RESTATED, *(f"{key}={value}" for key, value in overrides.items())])]

    def _read_line(self, raw: bytes) -> None:
        line = _DECORATION.sub("", both_ends(raw, self._line_end_bytes).decode(errors="ignore"))
        if (start := line.find(CONFIG_START)) >= 0:
            self._banner, self._trace, self.config_lines, self._sections = "", "", [], []
            self._process, self._column = "".join(PROCESS_MARK.findall(line, 0, start)[:1]), start
            self._lines_left, self._characters_left = _MAX_CONFIG_LINES, _MAX_CONFIG_CHARACTERS
            self._read_config(line[start:])
            return
        if banner := _BANNER.search(line):
            self._banner = banner[1]
        elif trace := _TRACE.match(line):
            self._trace = trace[1]
        if (b"actor_rollout_ref" in raw or b"overrides:" in raw) and _COMMAND.search(line):
            self._read_command(line)
        if self._sections:
            self._lines_left -= 1
            if self._lines_left < 0 or self._characters_left < 0:  # the config's end was lost
                self._sections = []
            elif text := self._part_of_config(line):
                self._read_config(text)

    def _part_of_config(self, line: str) -> str:
        """The line without its prefix, or "" if it is other output between the config's lines."""
        if self._process:
            line = line.partition(self._process)[2].removeprefix(":")
        elif PROCESS_MARK.search(line, 0, 160):
            return ""
        indented = _CONFIG_LINE.match(line, 1 if self._process else self._column)
        found = indented or _SHIFTED_CONFIG_LINE.match(line)
        return found[1] if found else ""

    def _read_config(self, text: str) -> None:
        self.config_lines.append(text)
        self._characters_left -= len(text)
        for token in _CONFIG_TOKEN.finditer(text):
            if token["value"]:
                self._keep(".".join([*self._sections[1:], token["key"]]), token["value"])
            elif token["opens"] or token["brace"] == "{":
                self._sections.append(token["key"] or "")
            elif token["brace"]:
                self._sections.pop()
            if not 0 < len(self._sections) < _MAX_CONFIG_DEPTH:
                self._sections = []
                return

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


class _NamesAsText(ast.NodeTransformer):
    """Python prints inf and nan as names, which `literal_eval` refuses."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id) if node.id in ("inf", "nan") else node.id)
