"""The settings that a log shows, as far as they bear on advice."""

import re
from collections.abc import Iterable

from .classify import printable, source_of
from .wording import OPTIONS, option_name

COMMAND_END_BYTES = 16 * 1024  # of a longer command, this much is read from each end
_MAX_SETTINGS = 160
_MAX_CONFIG_LINES = 5000
_RESTATED = "[rlvram: overrides:]"
_RESTATED_OPTIONS = "[rlvram: options:]"
_CONFIG_START = "{'actor_rollout_ref': {"
_COMMAND = re.compile(
    rf"with overrides: \[|{re.escape(_RESTATED)}|(?:^|[\s:m])\++ |\bpython[\d.]* |\bmain_ppo\b"
    r"|^\s*actor_rollout_ref\.\S+="
)
_ARGUMENT = re.compile(r"""(?<![\w.~])([\w.]{1,100})=['"]?([\w.+-]{1,24})(?![\w.+/-])""")
_EMPTY = re.compile(r"""(?<![\w.~])(\w{1,40}(?:\.\w{1,60}){1,6})=(?=',|'\]|\s|$)""")
_MAX_EMPTY = 4
_OPTION = re.compile(r"(?<!\S)(--[\w-]{1,60})(?:[ =](?!-)([\w.]{1,24})(?!\S))?")
_OPTIONS_COMMAND = re.compile(
    rf"{re.escape(_RESTATED_OPTIONS)}|^\++ |\b(?:python[\d.]*|accelerate launch|torchrun) "
)
_CONFIG_TOKEN = re.compile(
    r"""'(?P<key>\w+)': (?:(?P<opens>\{)|'?(?P<value>[\w.+-]{1,24})'?(?=[,}]))"""
    r"""|'[^']*'|"[^"]*"|(?P<brace>[{}])"""
)
_BEARS_ON_ADVICE = re.compile(
    r"(?:actor_rollout_ref|critic|reward_model|data|trainer)\.[\w.]*(?:micro_batch_size(?:_per_gpu)?|_offload"
    r"|offload_policy|_dynamic_bsz|_len_per_gpu|_parallel_size|_utilization|free_cache_engine"
    r"|max_(?:prompt|response)_length|max_model_len|max_num_seqs|n_gpus_per_node|lora.rank|strategy"
    r"|_checkpointing|remove_padding|layered_summon|enforce_eager|save_freq|actor_ckpt_to_keep"
    r"|(?<=trainer\.)total_training_steps|fused_kernels|model_dtype|nnodes|_batched_tokens"
    r"|dataloader_num_workers)"
)


class LoggedSettings:
    """Collects settings from Hydra's banner, a shell's trace, and the config that verl prints."""

    def __init__(self) -> None:
        self._values: dict[str, str] | None = None  # None until the log shows a command or config
        self._empty: list[str] = []  # keys that are given no value
        self.options: dict[str, str] = {}  # of TRL's or slime's command line
        self._sections: list[str] = []  # those that are open in the printed config
        self._config_source = ""
        self._config_lines_left = 0

    def read(self, block: bytes, distinct: bytes) -> None:
        """`distinct` has one of each of the block's lines, and is quicker to search."""
        if _may_hold_options(distinct):
            for raw in filter(_may_hold_options, block.split(b"\n")):
                self._read_options(_ends(raw))
        if not self._sections and not _may_hold_settings(distinct):
            return
        previous = b""
        for raw in block.split(b"\n"):
            if self._sections or (_may_hold_settings(raw) and raw != previous):
                self._read_line(raw)
                previous = b"" if self._sections else raw

    def arguments(self) -> list[str] | None:
        if self._values is None:
            return None
        return [f"{k}={v}" for k, v in (self._values | dict.fromkeys(self._empty, "")).items()]

    def kept_lines(self) -> list[str]:
        arguments = self.arguments()
        lines = [] if arguments is None else [" ".join([_RESTATED, *arguments])]
        options = [f"--{name}={value}" for name, value in self.options.items()]
        return [*lines, " ".join([_RESTATED_OPTIONS, *options])] if options else lines

    def _read_options(self, text: str) -> None:
        if _OPTIONS_COMMAND.search(text):
            given = {option_name(name): value for name, value in _OPTION.findall(text)}
            self.options |= {name: v or "true" for name, v in given.items() if name in OPTIONS}

    def _read_line(self, raw: bytes) -> None:
        text = _ends(raw)
        if _CONFIG_START in text:
            self._sections, self._config_lines_left = [], _MAX_CONFIG_LINES
            self._config_source = source_of(printable(raw))
            self._read_config(text[text.index(_CONFIG_START) :])
        elif _may_hold_settings(raw) and _COMMAND.search(text):
            self._keep(_ARGUMENT.findall(text))
            self._keep_empty(text)
        elif self._sections:
            self._config_lines_left -= 1
            if self._config_lines_left < 0:  # its end was lost
                self._sections = []
            elif source_of(printable(raw)) == self._config_source:
                self._read_config(text)

    def _read_config(self, text: str) -> None:
        for token in _CONFIG_TOKEN.finditer(text):
            if token["value"]:
                self._keep([(".".join([*self._sections[1:], token["key"]]), token["value"])])
            elif token["opens"] or token["brace"] == "{":
                self._sections.append(token["key"] or "")
            elif token["brace"]:
                self._sections.pop()
            if not 0 < len(self._sections) < 20:  # ended, or no config at all
                self._sections = []
                return

    def _keep_empty(self, command: str) -> None:
        """A later override, or a later command, may give the value."""
        empty_at = {found[1]: found.start() for found in _EMPTY.finditer(command)}
        keys = sorted(empty_at if _RESTATED in command else {*self._empty, *empty_at})
        empty = [key for key in keys if command.rfind(f"{key}=") == empty_at.get(key, -1)]
        self._empty = empty[:_MAX_EMPTY]

    def _keep(self, pairs: Iterable[tuple[str, str]]) -> None:
        values = self._values = self._values or {}
        for key, value in pairs:
            has_room = key in values or len(values) < _MAX_SETTINGS
            if has_room and len(key) <= 100 and _BEARS_ON_ADVICE.fullmatch(key):
                values[key] = value


def _may_hold_settings(text: bytes) -> bool:
    return b"actor_rollout_ref" in text or b"overrides:" in text


def _may_hold_options(text: bytes) -> bool:
    return b"--per_device_" in text or b"--rollout-" in text or b"[rlvram: options:]" in text


def _ends(raw: bytes) -> str:
    if len(raw) > 2 * COMMAND_END_BYTES:
        raw = raw[:COMMAND_END_BYTES] + raw[-COMMAND_END_BYTES:]
    return raw.decode(errors="ignore")
