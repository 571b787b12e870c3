"""What is known of a run's settings, and what is left to change in them.

verl's keys need pydantic, which a run's supervisor must not load, so they are imported late.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any


class Settings:
    """A name is a column, a field of `Stack`, or verl's key.

    The methods that word a change return "" where the run has made that change already.
    """

    def __init__(
        self, logged: list[str] | None = None, columns: Mapping[str, Any] | None = None
    ) -> None:
        self._logged, self._columns = logged, columns or {}

    def text(self, name: str) -> str:
        """In lower case; empty if it is not known."""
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
        from ...protocols.verl.keys import COLUMN_KEYS

        key = self._key(name)
        return f"{name} ({key})" if name in COLUMN_KEYS else key

    def lower(self, name: str, least: float = 1) -> str:
        return "" if self.number(name) <= least else f"lower {self[name]}"

    def lower_micro_batch(self, name: str) -> str:
        """The older key, without `_per_gpu`, counts the sequences of all GPUs."""
        for_all_gpus = not self._key(name).endswith("_per_gpu")
        gpus = max(1, self.number("gpu_count")) * max(1, self.number("trainer.nnodes"))
        return self.lower(name, gpus if for_all_gpus else 1)

    def raise_to(self, name: str, most: float) -> str:
        return "" if self.number(name) >= most else f"raise {self[name]}"

    def turn_on(self, name: str) -> str:
        return "" if self.is_on(name) else f"turn on {self[name]}"

    def turn_back_on(self, name: str) -> str:
        """For what is on unless a user turned it off."""
        return self.turn_on(name) if self.is_off(name) else ""

    def turn_off(self, name: str) -> str:
        doubt = "" if self.is_on(name) else " if it is on"
        return "" if self.is_off(name) else f"turn off {self[name]}{doubt}"

    @cached_property
    def uses_megatron(self) -> bool:
        if strategy := self._given.get("actor_rollout_ref.actor.strategy"):
            return strategy == "megatron"
        return any(key.startswith("actor_rollout_ref.actor.megatron.") for key in self._given)

    def _key(self, name: str) -> str:
        """Of a setting's keys, the one that this run uses."""
        keys = _keys(name)
        if name in ("parameter_offload", "optimizer_offload") and self.uses_megatron:
            return keys[0].replace("fsdp_config", "megatron")
        return next((key for key in keys if self._given.get(key, "0") != "0"), keys[0])

    @cached_property
    def _given(self) -> dict[str, str]:
        from ...protocols.verl.overrides import Overrides

        given = dict(Overrides(self._logged or ()).texts)
        given |= {_keys(name)[0]: str(v) for name, v in self._columns.items() if v is not None}
        return {k: text.lower() for k, text in given.items() if text not in ("None", "null")}

    @cached_property
    def _defaults(self) -> dict[str, str]:
        """They hold only where the log or the campaign would have shown another value."""
        from ...protocols.verl.keys import FIXED_OVERRIDES, VERL_DEFAULTS

        defaults = {} if self._logged is None else VERL_DEFAULTS
        fixed = FIXED_OVERRIDES if self._columns and self._logged is None else {}
        return defaults | {key: str(value).lower() for key, value in fixed.items()}


def _keys(name: str) -> list[str]:
    from ...protocols.verl.keys import COLUMN_ALIASES, COLUMN_KEYS, STACK_KEYS

    if name in COLUMN_KEYS:
        return [COLUMN_KEYS[name][0], *COLUMN_ALIASES[name]]
    return [STACK_KEYS.get(name, name)]


def choices(*changes: str) -> str:
    """One sentence of the changes that are left."""
    *others, last = [change for change in changes if change] or [""]
    sentence = f"{', '.join(others)}, or {last}" if others else last
    return f"{sentence[0].upper()}{sentence[1:]}." if sentence else ""
