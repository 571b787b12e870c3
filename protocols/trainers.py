"""The registry of training frameworks, and the record with which each describes itself.

A framework is a folder, frameworks/NAME/, whose framework.py defines `FRAMEWORK`. It is found by
its name, so this layer imports nothing above it. A run's supervisor reads the registry, so this
module must load no pydantic.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import Problem
from .tunables import Tunable

if TYPE_CHECKING:
    from .configuration import Configuration, Row

FRAMEWORKS = (
    "verl",
    "trl",
)


@dataclass(frozen=True)
class Metrics:
    """The names under which a framework reports each figure of a step, the preferred one first."""

    step_seconds: tuple[str, ...] = ()  # without one, the time between two steps' reports is used
    step_tokens: tuple[str, ...] = ()  # of all GPUs together
    tokens_so_far: tuple[str, ...] = ()
    shortest_response: tuple[str, ...] = ()  # these four are lengths in tokens
    longest_response: tuple[str, ...] = ()
    shortest_prompt: tuple[str, ...] = ()
    longest_prompt: tuple[str, ...] = ()
    failed_rollouts: tuple[str, ...] = ()  # a value above 0 under any of these names is a failure
    loss: tuple[str, ...] = ()
    grad_norm: tuple[str, ...] = ()
    learning_rate: tuple[str, ...] = ()
    epoch: tuple[str, ...] = ()
    global_step: tuple[str, ...] = ()
    stage_seconds: tuple[tuple[str, str], ...] = ()  # each stage, with the name of its time


@dataclass(frozen=True)
class LengthForcing:
    """How a framework makes every response as long as its cap, so that a run can be checked."""

    marker_variable: str  # set in the runs whose command is a list of this framework's overrides
    is_turned_on_by: Callable[[Sequence[str]], bool]  # takes overrides
    cap_keys: tuple[str, ...]  # dotted keys of a script's config, the preferred one first
    context_keys: tuple[str, ...]  # likewise, for the limit on a prompt and its response together
    fix: str  # what to do if the responses stay short


@dataclass(frozen=True)
class CommandRequest:
    """What a framework is given to build the command of one run."""

    python: str  # the interpreter, as it is named inside the site's container
    configuration: Row
    seed: int
    model_folder: Path | None
    train_file: Path | None  # only with `needs_data`


@dataclass(frozen=True)
class Framework:
    """All that rlvram knows of a training framework: how to plan, launch and read its runs.

    A simple framework gives `command`, and whatever else applies. One that needs the site or the
    campaign's files names a `launcher` of its own instead.
    """

    # Launching.
    command: Callable[[CommandRequest], Sequence[str]] | None = None
    launcher: str = "rlvram.launch.trainers.framework:FrameworkTrainer"  # a Trainer class
    packages: tuple[str, ...] = ()  # modules that must be installed where it runs
    unset_variables: tuple[str, ...] = ()  # patterns of variables that its runs do not inherit
    needs_model: bool = False
    needs_data: bool = False  # each workload must be built in, or listed under `workloads`
    compiles_gpu_code: bool = False  # it loads that code from the scratch folder
    # Text that a campaign's path must not hold, with the library that would misread it.
    unsafe_in_paths: Mapping[str, str] = field(default_factory=dict)

    # Planning.
    tunables: tuple[Tunable, ...] = ()
    own_columns: tuple[str, ...] = ()  # those that it reads and `Configuration` lacks
    required_columns: tuple[str, ...] = ("gpu_count",)  # in a CSV table
    unused_columns: tuple[str, ...] = ()
    gpu_only_columns: tuple[str, ...] = ()  # these have no effect on a CPU
    row_problems: Callable[[Any], Iterable[Problem]] = lambda _row: ()
    # The fix for a column that is named after one of the framework's keys. Empty for other names.
    fix_for_key_as_column: Callable[[str], str] = lambda _name: ""
    # Gives a row as it runs under the protocol's `verl_overrides`. None if it takes no overrides.
    apply_overrides: Callable[[Any, Sequence[str]], Row] | None = None
    # Gives the row to run, from the row with its defaults and the cells that the user wrote.
    planned_row: Callable[[Configuration, dict[str, Any]], Row] = lambda row, _cells: row
    script_variant: Framework | None = None  # applies where a protocol has a `script`
    is_users_command: bool = False  # it runs in the protocol's folder, and may read any column
    is_modelled: bool = False  # the memory formulas of `predict` describe it

    # Reading.
    metrics: Metrics = Metrics()
    length_forcing: LengthForcing | None = None

    @property
    def may_be_modelled(self) -> bool:
        """A user's command may start any framework, so it is given the benefit of the doubt."""
        return self.is_modelled or self.is_users_command

    def unused_columns_on(self, device: str) -> tuple[str, ...]:
        return self.unused_columns + (self.gpu_only_columns if device == "host" else ())


OWN_COMMAND = "command"  # how results name `trainer: {command: [...]}`


@cache
def framework_named(name: str) -> Framework:
    """The record of a registered framework, or of a user's own command."""
    if name == OWN_COMMAND:
        return Framework(
            launcher="rlvram.launch.trainers.command:CommandTrainer",
            tunables=framework_named("verl").tunables,  # the standard columns are verl's
            is_users_command=True,
            metrics=Metrics(step_tokens=("tokens",)),
        )
    framework: Framework = pkgutil.resolve_name(f"rlvram.frameworks.{name}.framework:FRAMEWORK")
    return framework


@cache
def known_metrics() -> Metrics:
    """Every framework's metrics together, as a run's records do not say which one it started."""
    tables = [astuple(framework_named(name).metrics) for name in (*FRAMEWORKS, OWN_COMMAND)]
    return Metrics(*(sum(names, ()) for names in zip(*tables, strict=True)))


def first_reported(values: Mapping[str, float], names: Iterable[str]) -> float | None:
    """The value of the first of these metrics that a step reports."""
    return next((values[name] for name in names if name in values), None)
