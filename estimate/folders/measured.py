"""The observation in a folder of `measure`, which knows a command but no configuration."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...frameworks.verl.scripts.reading import read_command
from ...frameworks.verl.settings.reading import is_whole_launch
from ...protocols.errors import InputError, Problem
from ...protocols.vocabulary import Label
from ...results.audit.slots import Slot
from ...results.logs.decoding import log_chunks
from ...results.run.evidence import Evidence
from ...results.run.gpu_use import unused_gpus
from ...results.store.records import LOG, Launch
from ..calibration.constants import LONG_RUN_STEPS, Observation
from ..launches import launch_case, read_run
from ..memory.case import Case
from ..metadata.from_checkpoint import ModelFinder
from ..past_runs import PastRun, RunReader
from .runs import real_tokens, step_stage_peaks, within_caps

_VERLS_WORD = re.compile(r"--config|[+~]*\w+\.[\w.]+=")
# Ray's summary of lines that it held back starts no run.
_CONFIG_START = re.compile(rb"\{'actor_rollout_ref': (?![^\n]{0,500}\[repeated )")
_SHOW_SETTINGS = "measure a verl run, and let its standard output through: use `| tee`, not `>`."


def measured_observation(
    place: str, slot: Slot, evidence: Evidence, find_model: ModelFinder
) -> Observation:
    if slot.state == Label.UNRESOLVED:
        cause = f"is unresolved ({slot.reason}), so its peak proves nothing."
        fix = "see why with `rlvram status`, and give a run that completed or ran out of memory."
        raise InputError(Problem(place, cause, fix))
    run, is_recorded = _past_run(place, evidence)
    case = _case(place, run, evidence, find_model)
    case = within_caps(case, {**run.tokens, **real_tokens([evidence])})
    if case.row.force_response_length and case.row.mean_response_tokens:
        is_forced = case.row.mean_response_tokens >= case.row.max_response_length
        case = case.with_columns(force_response_length=is_forced)

    steps, has_failed = max(slot.steps_done, len(run.steps)), slot.state == Label.MEMORY_FAILURE
    if not has_failed and steps < min(LONG_RUN_STEPS, case.row.total_training_steps):
        case = case.with_columns(total_training_steps=max(1, steps))
    # With no step, or with some of its GPUs unseen, the run's true peak may be higher.
    sampled = sum(len(node.launch["devices"]) for node, _ in evidence.nodes())
    is_floor = not steps or sampled < case.row.gpu_count
    return Observation(
        case,
        Label(slot.state),
        slot.peak_mib,
        step_stage_peaks([evidence]),
        slot.failed_stage,
        is_whole_run=is_recorded and (has_failed or not is_floor),
        is_floor=is_floor,
    )


def _past_run(place: str, evidence: Evidence) -> tuple[PastRun, bool]:
    """The run's settings, and whether they were recorded, and not read from a script just now."""
    reader, log = RunReader(), evidence.folder / LOG
    text = b"".join(log_chunks(log)) if log.is_file() else b""  # `measure` bounds its size
    reader.feed(text)
    run = reader.run() or PastRun()
    if (count := len(_CONFIG_START.findall(text))) > 1:
        cause = f"holds {count} runs of verl, and its peak may be that of any."
        raise InputError(Problem(place, cause, "measure one run at a time."))
    if run.config or run.arguments:
        return run, True
    command = evidence.launch["command"]
    start = next((at for at, word in enumerate(command) if _VERLS_WORD.match(word)), len(command))
    if is_whole_launch(command[start:]) and not any(map(_is_script, command[:start])):
        return replace(run, arguments=command[start:]), True
    return replace(run, arguments=_scripts_arguments(place, evidence.launch)), False


def _is_script(word: str) -> bool:
    return Path(word).name in ("bash", "sh") or word.endswith(".sh")


def _scripts_arguments(place: str, launch: Launch) -> list[str]:
    unseen = "shows no settings of verl's in its log or its command"
    try:
        script = read_command(launch["command"], Path(launch["cwd"]), os.environ)
    except InputError as error:
        cause = f"{unseen}, and {error.problems[0].place} {error.problems[0].cause}"
        raise InputError(Problem(place, cause, _SHOW_SETTINGS)) from None
    if script.unread:
        raise InputError(Problem(place, f"{unseen}.", _SHOW_SETTINGS))
    for file in filter(Path.is_file, script.launch.files):
        if file.stat().st_mtime > launch["launched_at"]:
            cause = f"{unseen}, and {file} has changed since the run."
            raise InputError(Problem(place, cause, _SHOW_SETTINGS))
    return script.launch.arguments


def _case(place: str, run: PastRun, evidence: Evidence, find_model: ModelFinder) -> Case:
    card = _card(place, evidence)
    try:
        columns, stack = read_run(replace(run, tokens={}), (), card)
        if "a config that was not read" in stack.differences:
            fix = f"run this in {evidence.launch['cwd']}, or {_SHOW_SETTINGS}"
            raise InputError(Problem("its own config", "was not found.", fix))
        beside = Path(evidence.launch["cwd"], str(columns.get("model_id")))
        if os.path.isfile(beside / "config.json"):  # noqa: PTH113, as the name may be too long
            columns = columns | {"model_id": str(beside)}
        return launch_case("its settings", (columns, stack), find_model.knowing(run.models))
    except InputError as error:
        named = (replace(each, place=f"{place}, {each.place}") for each in error.problems)
        raise InputError(*named) from None


def _card(place: str, evidence: Evidence) -> dict[str, Any]:
    used = [
        device
        for node, _ in evidence.nodes()
        for device in node.launch["devices"]
        if device["uuid"] not in unused_gpus(node)
    ]
    cards = {
        (each["name"], round(each["capacity_mib"])) for each in used or evidence.launch["devices"]
    }
    if len({name for name, _ in cards}) > 1:
        cause = f"ran on unlike GPUs: {', '.join(sorted({name for name, _ in cards}))}."
        raise InputError(Problem(place, cause, "measure on GPUs of one kind."))
    name, capacity_mib = min(cards)
    return {"accelerator": name, "device_capacity_mib": capacity_mib}
