"""The node's RAM ran out: what filled it, and what to change."""

import re

from ...frameworks.log_settings import Settings
from ...protocols.vocabulary import Stage
from .log_rule import Situation, Work, choices

_MORE_RAM = "raise the job's host memory (sbatch --mem)"
_LEAST_GROWTH_SHARE = 0.1
# Each half of the run must grow at this share of the mean pace, since one jump is not a leak.
_LEAST_PACE = 0.4
_LEAST_SHARE_OF_STEPS = 0.2  # in an excerpt, a shorter "half" shows only noise
_MANY_STEPS = 20
_RESUMING = re.compile(r"load_(?:from_)?checkpoint|_load_optimizer")
_SAVING = re.compile(r"save_(?:checkpoint|model)\b")
_DATA_WORKER = re.compile(r"DataLoader worker|pt_data_worker|_pin_memory_loop|utils/data/")


def by_cause(situation: Situation) -> str:
    found = " ".join(filter(None, (_leak(situation), _spike(situation)))) or _in_general(situation)
    return f"The node's RAM ran out, which says nothing about the GPUs. {found}"


def _leak(situation: Situation) -> str:
    """Advice for memory that grew steadily from step to step, or "" if it did not."""
    readings = situation.activity.host_gb
    readings = readings[1:] if len(readings) > 3 else readings  # the first step warms up
    if len(readings) < 3:
        return ""
    (first_step, first_gb), (last_step, last_gb) = readings[0], readings[-1]
    middle = min(readings[1:-1], key=lambda r: abs(2 * r[0] - first_step - last_step))
    growth_gb = last_gb - first_gb
    halves = [
        ((end[0] - start[0]) / max(1, last_step - first_step), end[1] - start[1])
        for start, end in ((readings[0], middle), (middle, readings[-1]))
    ]
    is_steady = all(
        share < _LEAST_SHARE_OF_STEPS or gb >= _LEAST_PACE * share * growth_gb
        for share, gb in halves
    )
    if growth_gb <= _LEAST_GROWTH_SHARE * first_gb or not is_steady:
        return ""
    return (
        f"Its use grew steadily, from {first_gb:.0f} GB at step {first_step} to {last_gb:.0f} GB "
        f"at step {last_step}: a leak, which more memory only postpones. "
        f"{_find_leak(situation)}"
    )


def _find_leak(situation: Situation) -> str:
    gb, name = situation.activity.largest_process or (0, "")
    largest = f" ({name} was the largest, with {gb:.0f} GB)" if name else ""
    return (
        f"Find the process that grows{largest}: upgrade the rollout engine if it is that, and look "
        "for what a reward function or dataset keeps. Until then, save checkpoints with "
        f"{situation.settings['save_freq']} and resume."
    )


def _spike(situation: Situation) -> str:
    """Advice for what the run was doing, if its tracebacks, Ray or its last lines show that."""
    s, activity = situation.settings, situation.activity
    largest = activity.largest_process[1] if activity.largest_process else ""
    shown = " ".join((situation.line, *situation.context, largest))
    doing = "" if situation.stage else activity.doing
    if _RESUMING.search(shown):
        changes = choices(_MORE_RAM, "resume from the weights alone, without the optimizer")
        return f"It was loading a checkpoint, in every process of the node at once. {changes}"
    if situation.stage == Stage.CHECKPOINT or doing == "saving" or _SAVING.search(shown):
        return f"A checkpoint's save copies its state to the host. {_save_less(s)}"
    if situation.work is Work.READING_DATA or _DATA_WORKER.search(shown):
        changes = choices(s.lower("data_workers", least=0), _MORE_RAM)
        return f"It was reading data, and each worker process holds its own batches. {changes}"
    if situation.work is Work.OFFLOADING:
        changes = choices(*_offload_less(s), _MORE_RAM, "spread the run over more nodes")
        return f"It was offloading from the GPUs, and the host must hold all of that. {changes}"
    if situation.stage == Stage.INITIALIZING or doing == "loading" or "init_model" in largest:
        changes = choices(_MORE_RAM, s.change("load_less"), *_offload_less(s))
        return f"It was loading the model, of which each process may hold a copy. {changes}"
    return ""


def _in_general(situation: Situation) -> str:
    s, steps = situation.settings, situation.activity.steps_done or 0
    usual = choices(_MORE_RAM, *_offload_less(s))
    interval = s.number("save_freq")
    if steps and not situation.stage and interval > 1 and (steps + 1) % interval == 0:
        return f"Step {steps + 1} was due to save a checkpoint. {_save_less(s)}"
    if steps >= _MANY_STEPS and len(situation.activity.host_gb) < 3:
        return (
            f"{usual} It had sufficed for {steps} steps, so check whether its use grows with each "
            f"step: more memory only postpones a leak. {_find_leak(situation)}"
        )
    return usual


def _save_less(s: Settings) -> str:
    changes = choices(s.change("save_less"), _MORE_RAM)
    return f"{changes} A checkpoint without the optimizer cannot resume the run exactly."


def _offload_less(s: Settings) -> list[str]:
    policy = s.turn_off("offload_policy") if s.text("offload_policy") == "true" else ""
    return [s.turn_off("parameter_offload"), s.turn_off("optimizer_offload"), policy]
