"""Record a trial's steps as verl's file logger would, with the same numbering in every release."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from rlvram_evidence import append_line

from rlvram_verl.script_record import Record
from rlvram_verl.script_settings import STEPS, select

_SECONDS, _TOKENS = "timing_s/step", "perf/total_num_tokens"
_TRAINING_TIMES = {f"{unit}/{name}" for unit in ("timing", "timing_s") for name in ("step", "gen")}


class Steps:
    """The steps that this process logs."""

    def __init__(self, orders: dict[str, Any], record: Record, *, old_loop: bool) -> None:
        self.path, self.last = orders["metrics"], orders["settings"][STEPS]
        self.record, self.old_loop = record, old_loop
        self.offset = 0

    def add(self, data: Any, step: int) -> bool:
        """Record what verl logs. Returns True if the trainer would go on past its last step."""
        metrics = _numbers(data)
        is_training = not _TRAINING_TIMES.isdisjoint(metrics)
        if is_training and self.old_loop:
            metrics = _speed_of_old_loop(metrics, self.record) | metrics
            if step == 0:  # verl 0.1 counts steps from 0
                self.offset = 1
        number = step + self.offset
        if number <= self.last:
            append_line(self.path, {"step": number, "data": metrics})
        return is_training and (number > self.last or (self.old_loop and number == self.last))


def _numbers(data: Any) -> dict[str, float]:
    """Keep the metrics that are numbers, including numpy's and torch's."""
    numbers = {}
    for name, value in data.items():
        with suppress(TypeError, ValueError, RuntimeError):
            numbers[str(name)] = float(value)
    return numbers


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
