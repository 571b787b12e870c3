"""Write settings.jsonl. A trial's processes also learn from it which settings were applied."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any, NoReturn

from rlvram_evidence import append_line, configuration_error


def plain_config(config: Any) -> dict[str, Any]:
    """Convert a config to JSON's types. An interpolation that fails stays as it is written."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    def resolved(node: Any, key: Any) -> Any:
        try:
            value = node[key]
        except OmegaConfBaseException:
            return OmegaConf.to_container(node)[key]  # type: ignore[index, unused-ignore]
        if OmegaConf.is_dict(value):
            return {str(name): resolved(value, name) for name in value}
        if OmegaConf.is_list(value):
            return [resolved(value, index) for index in range(len(value))]
        return value

    if OmegaConf.is_dict(config):
        config = {str(name): resolved(config, name) for name in config}
    return json.loads(json.dumps(config, default=str)) if isinstance(config, dict) else {}


class Record:
    """The file of one run, which results/run/script_record.py reads."""

    def __init__(self, orders: dict[str, Any]) -> None:
        # A walkthrough checks a script before any run, so it records only a refusal.
        self.is_walkthrough = orders.get("walkthrough", False)
        self.path = Path(orders["record"])

    def add(self, event: str, **details: Any) -> None:
        # It may hold secrets until the supervisor hides them, at the run's end.
        append_line(str(self.path), {"event": event, **details}, 0o600)

    def add_config(self, config: dict[str, Any]) -> None:
        """Record a config, with the version and path of the verl that this process imported."""
        verl = sys.modules.get("verl")
        version, folders = getattr(verl, "__version__", None), getattr(verl, "__path__", ())
        path = next((str(Path(folder).resolve()) for folder in folders), None)
        self.add("composed", verl_version=version, verl_path=path, config=config)

    def first(self, event: str) -> dict[str, Any] | None:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return next((line for line in map(json.loads, lines) if line["event"] == event), None)

    def refuse_in_walkthrough(self) -> None:
        if self.is_walkthrough:
            self.refuse(
                "An allowed command starts verl or Ray, which only the script's launch may do. "
                "Run that command yourself beforehand, and leave out its --allow."
            )

    def refuse(self, cause: str) -> NoReturn:
        """Record a refusal, and end this process. `cause` includes the fix."""
        self.add("refused", cause=cause)
        configuration_error(cause)
