"""Run the probes that the rule asks for inside one start-up, and record each at once."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from rlvram_evidence import append_event
from rlvram_patches import Patches

from rlvram_verl.script_record import Record

from . import seam
from .remote import is_out_of_memory
from .training import OFFLOAD_COLUMNS, InvalidProbe, Runner, unmeasured

_RULE_PACKAGE = "rlvram_probing_rule"


def load_rule(folder: str, name: str) -> Any:
    """Import a module of protocols/probing from its folder, without importing rlvram."""
    if _RULE_PACKAGE not in sys.modules:
        sys.modules[_RULE_PACKAGE] = ModuleType(_RULE_PACKAGE)
        sys.modules[_RULE_PACKAGE].__path__ = [folder]
    return importlib.import_module(f"{_RULE_PACKAGE}.{name}")


def write(path: str, event: str, details: Mapping[str, Any]) -> Any:
    """Put a line of probes.jsonl on the disk. Returns `details` as the audit will read them."""
    line = json.dumps({"event": event, **details, "time": time.time()}, allow_nan=False)
    with Path(path).open("a") as file:
        file.write(line + "\n")
        file.flush()
        os.fsync(file.fileno())
    return json.loads(json.dumps(details))


def probe_in_first_step(
    patches: Patches, orders: dict[str, Any], end_run: Callable[[], NoReturn]
) -> None:
    """Make this run a probing start-up. It ends after its probes, or once there can be none."""

    def on_unavailable(reason: str) -> NoReturn:
        write(orders["probe"]["log"], "unavailable", {"reason": reason})
        end_run()

    def on_ready(runner: Runner) -> NoReturn:
        try:
            started = Record(orders).first("started") or {}
            loop = Loop(orders["probe"], runner, started["job"])
        except Exception as error:
            traceback.print_exc()
            on_unavailable(seam.surprise(error))
        loop.run()
        end_run()

    seam.follow_trainer(patches, on_ready, on_unavailable, keeps_all_rows=True)


class Loop:
    """Asks the rule for a probe, runs it and records it, until the rule wants no more."""

    def __init__(self, paths: Mapping[str, Any], runner: Runner, script: Mapping[str, Any]) -> None:
        """`paths` are the hook's orders for probing, and `script` is from `job_facts`."""
        self.log, self.runner = paths["log"], runner
        self.orders = json.loads(Path(paths["orders"]).read_text())
        self.launched_at = json.loads(Path(paths["launch"]).read_text())["launched_at"]
        self.next_probe = load_rule(paths["rule"], "rule").next_probe
        self.split_columns = load_rule(paths["rule"], "stages").SPLIT_COLUMNS
        runner.use_script(script["own"], script["own_batch"], self.split_columns)
        self.job = write(self.log, "job", self._job(script))
        if runner.has_images:
            append_event({"note": "The worst-case batch has no images, but the real one has."})

    def _job(self, script: Mapping[str, Any]) -> dict[str, Any]:
        runner, stages = self.runner, self.runner.stages
        shown = ("own", "launched", "same_value", "followers", "loss_settings")
        return {name: script[name] for name in shown} | {
            "stages": stages,
            "switchable": self._switchable(),
            "max_prompt_tokens": runner.cap[0],
            "max_response_tokens": runner.cap[1],
            "context_tokens": runner.facts["actor_update"].context_tokens,
            "step_sequences": {stage: runner.step_sequences(stage) for stage in stages},
            "divisible_sequences": {stage: runner.divisible_sequences(stage) for stage in stages},
            "micro_batch_unit": 1,
            "budget_gpus": {stage: runner.facts[stage].layout.budget_gpus for stage in stages},
            "padded_stages": [s for s in stages if not runner.facts[s].layout.removes_padding],
            "step_prompts": runner.batch["prompts"],
            "lengths": runner.lengths(),
            "seconds_to_start": self._elapsed_seconds(),
        }

    def _switchable(self) -> list[str]:
        columns: list[str] = []
        for stage in self.runner.stages:
            facts, split = self.runner.facts[stage], self.split_columns[stage]
            if facts.can_switch_split and facts.role == "critic":
                # No key of verl's config changes the kind of the critic's batches.
                columns.append(split.token_budget if facts.dynamic else split.micro_batch)
            elif facts.can_switch_split:
                columns += split
            if facts.can_switch_offload:
                columns += OFFLOAD_COLUMNS.get(facts.role, ())
        return list(dict.fromkeys(columns))

    def run(self) -> None:
        """Probe until the rule is content, or until a failure from which verl cannot recover."""
        results: list[Any] = []
        while (probe := self.next_probe(self.orders, self.job, results)) is not None:
            probe = write(self.log, "started", probe)
            found, outcome, detail, can_go_on = unmeasured(), "ok", "", True
            try:
                found = self._measure(probe)
            except InvalidProbe as error:
                outcome, detail = "failed", str(error)
            except Exception as error:
                is_memory = is_out_of_memory(f"{type(error).__name__}: {error}")
                outcome = "out_of_memory" if is_memory else "failed"
                detail, can_go_on = seam.last_line(error), False
                if not is_memory:
                    traceback.print_exc()
            ending = {
                "outcome": outcome,
                "detail": detail,
                "elapsed_seconds": self._elapsed_seconds(),
            }
            results.append(write(self.log, "done", {**probe, **found, **ending}))
            if not can_go_on:
                return
        write(self.log, "ended", {})

    def _measure(self, probe: Any) -> Any:
        if probe["stage"] in self.split_columns:
            return self.runner.run(probe)
        from . import rollout

        return rollout.run(self.runner, probe, self.orders["lengths"] or self.job["lengths"])

    def _elapsed_seconds(self) -> float:
        return float(round(time.time() - self.launched_at, 3))
