"""What is known of a run's settings, and what is left to change in them.

verl's keys need pydantic, which a run's supervisor must not load, so they are imported late.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from .logged_trainer import Trainer
from .wording import BY_KEY, WORDING, option_name

_OTHER_KEYS = {"node_count": "trainer.nnodes", "data_workers": "data.dataloader_num_workers"}


class Settings:
    """A name is a row of `WORDING`, a column, a field of `Stack`, or verl's key.

    The methods that word a change return "" where the run has made that change already, or its
    trainer has no such setting. Where no trainer is known, they use verl's words.
    """

    def __init__(
        self,
        logged: list[str] | None = None,
        columns: Mapping[str, Any] | None = None,
        trainer: Trainer | None = None,
        options: Mapping[str, str] | None = None,
    ) -> None:
        self._logged, self._columns, self._options = logged, columns or {}, options or {}
        self._trainer = trainer or Trainer.VERL
        self.trainer_is_known = trainer is not None
        self.is_verl = self._trainer is Trainer.VERL
        self.empty = [argument[:-1] for argument in logged or () if argument.endswith("=")]

    def text(self, name: str) -> str:
        """In lower case; empty if it is not known."""
        if not self.is_verl:
            if column := self._column(name):
                return str(self._columns[column]).lower()
            return self._options.get(option_name(self._words(name)), "").lower()
        key = self._key(name)
        return self._given.get(key) or self._defaults.get(key, "")

    def number(self, name: str) -> float:
        """NaN if it is not known, so that no comparison with it holds."""
        try:
            return float(self.text(name))
        except ValueError:
            return math.nan

    def is_on(self, name: str) -> bool:
        return self.text(name) == "true"

    def is_off(self, name: str) -> bool:
        return self.text(name) == "false"

    def __getitem__(self, name: str) -> str:
        """How advice spells a setting; with this, `str.format_map` fills in a text."""
        from ...frameworks.verl.keys import COLUMN_KEYS

        words = self._words(name)
        if words == BY_KEY:
            key = self._key(name)
            return f"{name} ({key})" if name in COLUMN_KEYS else key
        if not self.is_verl and (column := self._column(name)):
            return f"{column} ({words.partition(' (')[0]})"
        return (words or WORDING[name].other).format_map(self)

    def change(self, name: str) -> str:
        """A whole change, as the trainer's row of `WORDING` has it."""
        return self._words(name).format_map(self)

    def lower(self, name: str, least: float = 1) -> str:
        return "" if self.number(name) <= least else self._worded("lower", name)

    def lower_micro_batch(self, name: str) -> str:
        """verl's older key, without `_per_gpu`, counts the sequences of all GPUs."""
        for_all_gpus = self.is_verl and not self._key(name).endswith("_per_gpu")
        return self.lower(name, self.all_gpus if for_all_gpus else 1)

    def raise_to(self, name: str, most: float) -> str:
        return "" if self.number(name) >= most else self._worded("raise", name)

    def turn_on(self, name: str) -> str:
        return "" if self.is_on(name) else self._worded("turn on", name)

    def turn_back_on(self, name: str) -> str:
        """For what is on unless a user turned it off."""
        return self.turn_on(name) if self.is_off(name) else ""

    def turn_off(self, name: str) -> str:
        change = "" if self.is_off(name) else self._worded("turn off", name)
        return f"{change} if it is on" if change and not self.is_on(name) else change

    @property
    def all_gpus(self) -> float:
        return max(1, self.number("gpu_count")) * max(1, self.number("node_count"))

    @cached_property
    def uses_megatron(self) -> bool:
        """Whether it is verl with that back end."""
        if not self.is_verl:
            return False
        if strategy := self._given.get("actor_rollout_ref.actor.strategy"):
            return strategy == "megatron"
        return any(key.startswith("actor_rollout_ref.actor.megatron.") for key in self._given)

    def _worded(self, verb: str, name: str) -> str:
        return f"{verb} {self[name]}" if self._words(name) else ""

    def _words(self, name: str) -> str:
        if name in WORDING:
            return WORDING[name].of(self._trainer)
        return BY_KEY if self.is_verl else ""

    def _column(self, name: str) -> str | None:
        """The campaign's column behind another trainer's setting, which several names may share."""
        from ...protocols.trainers import TRAINERS

        unused = TRAINERS["trl"].unused_columns if self._trainer is Trainer.TRL else ()
        used = (c for c in WORDING if self._columns.get(c) is not None and c not in unused)
        words = self._words(name)
        return next((column for column in used if words and self._words(column) == words), None)

    def _key(self, name: str) -> str:
        """Of a setting's keys, the one that this run uses."""
        keys = _keys(name)
        if name in ("parameter_offload", "optimizer_offload") and self.uses_megatron:
            return keys[0].replace("fsdp_config", "megatron")
        return next((key for key in keys if self._given.get(key, "0") != "0"), keys[0])

    @cached_property
    def _given(self) -> dict[str, str]:
        from ...frameworks.verl.overrides import Overrides

        given = dict(Overrides(self._logged or ()).texts)
        given |= {_keys(name)[0]: str(v) for name, v in self._columns.items() if v is not None}
        return {k: text.lower() for k, text in given.items() if text not in ("None", "null")}

    @cached_property
    def _defaults(self) -> dict[str, str]:
        """They hold only where the log or the campaign would have shown another value."""
        from ...frameworks.verl.keys import FIXED_OVERRIDES, VERL_DEFAULTS

        defaults = {} if self._logged is None else VERL_DEFAULTS
        fixed = FIXED_OVERRIDES if self._columns and self._logged is None else {}
        return defaults | {key: str(value).lower() for key, value in fixed.items()}


def _keys(name: str) -> list[str]:
    from ...frameworks.verl.keys import COLUMN_ALIASES, COLUMN_KEYS, STACK_KEYS

    if name in COLUMN_KEYS:
        return [COLUMN_KEYS[name][0], *COLUMN_ALIASES[name]]
    return [(STACK_KEYS | _OTHER_KEYS).get(name, name)]


def choices(*changes: str) -> str:
    """One sentence of the changes that are left."""
    *others, last = list(dict.fromkeys(filter(None, changes))) or [""]
    sentence = f"{', '.join(others)}, or {last}" if others else last
    return f"{sentence[0].upper()}{sentence[1:]}." if sentence else ""
