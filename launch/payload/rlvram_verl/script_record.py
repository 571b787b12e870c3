"""Write a trial's records: the settings that were applied, and the metrics of its steps."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from rlvram_evidence import append_line, configuration_error

from rlvram_verl.script_settings import STEPS, select

_SECONDS, _TOKENS = "timing_s/step", "perf/total_num_tokens"
_TRAINING_TIMES = {f"{unit}/{name}" for unit in ("timing", "timing_s") for name in ("step", "gen")}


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
    """A run's settings.jsonl. results/run/script_record.py and the trial's processes read it."""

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


class Steps:
    """Records steps as verl's file logger would, with the same numbering in every release."""

    def __init__(self, orders: dict[str, Any], record: Record, *, old_loop: bool) -> None:
        self.path, self.last = orders["metrics"], orders["settings"][STEPS]
        self.record, self.old_loop = record, old_loop
        self.offset = 0

    def add(self, data: Any, step: int) -> bool:
        """Record what verl logs. Returns True if the trainer would go on past its last step."""
        metrics = {}  # those that are numbers, including numpy's and torch's
        for name, value in data.items():
            with suppress(TypeError, ValueError, RuntimeError):
                metrics[str(name)] = float(value)
        is_training = not _TRAINING_TIMES.isdisjoint(metrics)
        if is_training and self.old_loop:
            metrics = _speed_of_old_loop(metrics, self.record) | metrics
            if step == 0:  # verl 0.1 counts steps from 0
                self.offset = 1
        number = step + self.offset
        if number <= self.last:
            append_line(self.path, {"step": number, "data": metrics})
        return is_training and (number > self.last or (self.old_loop and number == self.last))


def _speed_of_old_loop(metrics: dict[str, float], record: Record) -> dict[str, float]:
    """Derive a step's time, which verl 0.1 does not log, and its tokens, which 0.2 lacks too."""
    speed = {}
    parts = [name for name in metrics if name.startswith("timing/") and name != "timing/testing"]
    if parts:
        speed[_SECONDS] = metrics.get("timing/step") or sum(metrics[name] for name in parts)
    if token_ms := metrics.get("timing_per_token_ms/update_actor"):
        speed[_TOKENS] = round(metrics["timing_s/update_actor"] * 1000 / token_ms)
    elif "prompt_length/mean" in metrics and "response_length/mean" in metrics:
        config = (record.first("composed") or {})["config"]
        responses = select(config, "actor_rollout_ref.rollout").get("n", 1)
        tokens = metrics["prompt_length/mean"] + metrics["response_length/mean"]
        speed[_TOKENS] = round(tokens * responses * select(config, "data.train_batch_size"))
    return speed
