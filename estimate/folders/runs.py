"""What a run's evidence shows of its real steps, and the case that a script's run was."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...frameworks.verl.settings.reading import read_config
from ...frameworks.verl.which_release import Found
from ...protocols.planning.plan import Plan
from ...results.audit.slots import Slot
from ...results.run.evidence import Evidence
from ...results.run.growth import run_growth
from ...results.run.script_record import composed_config, composed_version
from ..launches import columns_without_keys, script_case
from ..memory.case import Case
from ..metadata.from_checkpoint import ModelFinder
from ..past_runs import METRIC_BY_COLUMN
from ..unmodelled import modelled


def real_tokens(runs: Iterable[Evidence]) -> dict[str, float]:
    """By column, the most of any step, as `predict` takes them from a log."""
    steps = [step.metrics for run in runs for step in run.events.steps.values()]
    most = {
        column: max((step.get(metric, 0) for step in steps), default=0)
        for column, metric in METRIC_BY_COLUMN.items()
    }
    return {column: round(tokens, 1) for column, tokens in most.items() if tokens >= 1}


def step_stage_peaks(runs: Iterable[Evidence]) -> dict[str, float]:
    """Each stage's peak in the finished steps, without what the stage before it left behind."""
    peaks: dict[str, float] = {}
    for run in runs:
        for name, stage in run_growth(run).stages.items():
            if stage.step_peaks_mib:
                peaks[name] = max(peaks.get(name, 0), *stage.step_peaks_mib.values())
    return peaks


def within_caps(case: Case, tokens: Mapping[str, float]) -> Case:
    """Give a case real lengths. Images and tools' answers can count beyond a cap."""
    prompt_cap, response_cap = case.row.max_prompt_length, case.row.max_response_length
    caps = {name: response_cap if "response" in name else prompt_cap for name in tokens}
    return case.with_columns(**{name: min(tokens[name], caps[name]) for name in tokens})


def at_worst_case(case: Case) -> Case:
    """Every prompt and response at its cap, with the optimizer's state in place."""
    return case.with_columns(
        mean_prompt_tokens=case.row.max_prompt_length,
        longest_prompt_tokens=case.row.max_prompt_length,
        mean_response_tokens=case.row.max_response_length,
        force_response_length=True,
        total_training_steps=2,
    )


class ScriptRun:
    """A run of a user's script. It is read from verl's composed config: a script may change."""

    def __init__(self, plan: Plan, slot: Slot, folder: Path, find_model: ModelFinder) -> None:
        self._plan, self._find_model = plan, find_model
        self._given = columns_without_keys(plan.configurations[slot.configuration_id])
        self._found = Found(logged=composed_version(folder))
        self.folder, self.config = folder, composed_config(folder) or {}

    def case(self, columns: Mapping[str, Any] = {}, overrides: Sequence[str] = ()) -> Case:
        settings = read_config(self.config, {**self._given, **columns}, overrides, self._found)
        return script_case(self._plan, modelled(settings), self._find_model)
