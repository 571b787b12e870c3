"""Find which of a run's keys the user would have to add to the script to get the same config."""

from __future__ import annotations

from typing import Any

from .script_settings import ABSENT, select


def changed_keys(written: dict[str, Any], values: dict[str, Any]) -> set[str]:
    """Return the keys of `values` without which the script's config would resolve differently.

    `written` is that config, unresolved. A key that copies another with `${...}` may be needed
    only to keep its old value, and may be needless although its value changes.
    """
    from omegaconf import OmegaConf

    config, changed = OmegaConf.create(written), set()
    for key, value in values.items():
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    for key, value in values.items():
        if (own := select(written, key)) is not ABSENT:
            OmegaConf.update(config, key, own, merge=False)
            found = OmegaConf.select(config, key, throw_on_resolution_failure=False)
            if found == value and (found is not None or own is None):
                continue
            OmegaConf.update(config, key, value, merge=False)
        changed.add(key)
    return changed
