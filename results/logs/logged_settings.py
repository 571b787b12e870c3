"""The settings that a log shows, as far as they bear on advice."""

import re
from collections.abc import Iterable

from .classify import printable, source_of

COMMAND_END_BYTES = 16 * 1024  # of a longer command, this much is read from each end
_MAX_SETTINGS = 160
_MAX_CONFIG_LINES = 5000
_RESTATED = "[rlvram: overrides:]"
_CONFIG_START = "{'actor_rollout_ref': {"
_COMMAND = re.compile(
    rf"with overrides: \[|{re.escape(_RESTATED)}|(?:^|[\s:m])\++ |\bpython[\d.]* |\bmain_ppo\b"
    r"|^\s*actor_rollout_ref\.\S+="
)
_ARGUMENT = re.compile(r"""(?<![\w.~])([\w.]{1,100})=['"]?([\w.+-]{1,24})(?![\w.+/-])""")
_CONFIG_TOKEN = re.compile(
    r"""'(?P<key>\w+)': (?:(?P<opens>\{)|'?(?P<value>[\w.+-]{1,24})'?(?=[,}]))"""
    r"""|'[^']*'|"[^"]*"|(?P<brace>[{}])"""
)
_BEARS_ON_ADVICE = re.compile(
    r"(?:actor_rollout_ref|critic|reward_model|data|trainer)\.[\w.]*(?:micro_batch_size(?:_per_gpu)?|_offload"
    r"|offload_policy|_dynamic_bsz|_len_per_gpu|_parallel_size|_utilization|free_cache_engine"
    r"|max_(?:prompt|response)_length|max_model_len|max_num_seqs|n_gpus_per_node|lora.rank|strategy"
    r"|_checkpointing|remove_padding|layered_summon|enforce_eager|save_freq|actor_ckpt_to_keep"
    r"|(?<=trainer\.)total_training_steps|fused_kernels|model_dtype|nnodes|_batched_tokens)"
)


class LoggedSettings:
    """Collects settings from Hydra's banner, a shell's trace, and the config that verl prints."""

    def __init__(self) -> None:
        self._values: dict[str, str] | None = None  # None until the log shows a command or config
        self._sections: list[str] = []  # those that are open in the printed config
        self._config_source = ""
        self._config_lines_left = 0

    def read(self, block: bytes, distinct: bytes) -> None:
        """`distinct` has one of each of the block's lines, and is quicker to search."""
        if not self._sections and not _may_hold_settings(distinct):
            return
        previous = b""
        for raw in block.split(b"\n"):
            if self._sections or (_may_hold_settings(raw) and raw != previous):
                self._read_line(raw)
                previous = b"" if self._sections else raw

    def arguments(self) -> list[str] | None:
        return None if self._values is None else [f"{k}={v}" for k, v in self._values.items()]

    def kept_lines(self) -> list[str]:
        arguments = self.arguments()
        return [] if arguments is None else [" ".join([_RESTATED, *arguments])]

    def _read_line(self, raw: bytes) -> None:
        if len(raw) > 2 * COMMAND_END_BYTES:
            raw = raw[:COMMAND_END_BYTES] + raw[-COMMAND_END_BYTES:]
        text = raw.decode(errors="ignore")
        if _CONFIG_START in text:
            self._sections, self._config_lines_left = [], _MAX_CONFIG_LINES
            self._config_source = source_of(printable(raw))
            self._read_config(text[text.index(_CONFIG_START) :])
        elif _may_hold_settings(raw) and _COMMAND.search(text):
            self._keep(_ARGUMENT.findall(text))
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

    def _keep(self, pairs: Iterable[tuple[str, str]]) -> None:
        values = self._values = self._values or {}
        for key, value in pairs:
            has_room = key in values or len(values) < _MAX_SETTINGS
            if has_room and len(key) <= 100 and _BEARS_ON_ADVICE.fullmatch(key):
                values[key] = value


def _may_hold_settings(text: bytes) -> bool:
    return b"actor_rollout_ref" in text or b"overrides:" in text
