"""The case of a user's own launch: from its script, its arguments, or a run that happened."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..frameworks.verl.keys import COLUMN_KEYS
from ..frameworks.verl.launch_script import Launch, read_script
from ..frameworks.verl.read_settings import Reading, read_config, read_launch
from ..frameworks.verl.scripts.paste import row_overrides
from ..frameworks.verl.scripts.reading import Script, read_command
from ..frameworks.verl.scripts.settings import ScriptSettings, launch_config
from ..frameworks.verl.settings.config_places import Places
from ..frameworks.verl.settings.own_config import OwnConfig, own_config
from ..frameworks.verl.stack import Stack
from ..protocols.configuration import OWN_WORKLOAD, Configuration
from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.planning.configuration_rows import build_configurations
from ..protocols.planning.plan import Plan
from .calibration.refusals import refusals
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .past_runs import PastRun

LENGTH_CAPS = {
    "mean_prompt_tokens": "max_prompt_length",
    "mean_response_tokens": "max_response_length",
}
_VERLS_ENTRIES = ("verl.trainer.main_ppo", "verl/trainer/main_ppo.py")


def script_reading(path: Path, overrides: Sequence[str], settings: Mapping[str, Any]) -> Reading:
    script = Script(Path.cwd(), read_script(path, os.environ))
    return _launch_reading(script.launch, overrides, settings, launch_config(script, overrides))


def script_cases(
    plan: Plan,
    find_model: ModelFinder,
    overrides: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> list[Case]:
    """For each row of a protocol with a `script`: the script's settings, with the row's on top."""
    protocol = plan.protocol
    script = read_command(protocol.script or [], plan.path.parent, os.environ)
    refuse(script.unread)
    own = ScriptSettings(script, [*protocol.verl_overrides, *overrides])

    def case_of(row: Configuration) -> Case:
        # The older spellings stay, since they tell the release of verl. The later key holds.
        pasted = row_overrides(row, own, protocol.allocation_nodes)
        ours = [each for each in pasted if not each.endswith("=null")]
        arguments = [*ours, *protocol.verl_overrides, *overrides]
        given = columns_beside_verls(row) | {"total_training_steps": row.total_training_steps}
        reading = _launch_reading(
            script.launch, arguments, given | dict(settings or {}), own.config
        )
        return script_case(plan, reading, find_model)

    return map_or_refuse(case_of, plan.configurations.values())


def columns_beside_verls(row: Configuration) -> dict[str, Any]:
    """What a script's row says that verl's settings do not: its name, device and real lengths."""
    return row.model_dump(exclude={*COLUMN_KEYS, "adaptation"}, exclude_none=True)


def script_case(plan: Plan, reading: Reading, find_model: ModelFinder) -> Case:
    """A script's paths start at the protocol's folder."""
    columns, stack = reading
    beside = plan.path.parent / str(columns.get("model_id"))
    if os.path.isfile(beside / "config.json"):  # noqa: PTH113, as the name may be too long
        columns = columns | {"model_id": str(beside)}
    return launch_case(str(plan.path), (columns, stack), find_model, plan.protocol.model_revision)


def _launch_reading(
    launch: Launch, overrides: Sequence[str], settings: Mapping[str, Any], config: OwnConfig
) -> Reading:
    columns, stack = _reading([*launch.arguments, *overrides], settings, config)
    stack = stack.noting(*launch.assumptions)
    if launch.entry and not launch.entry.endswith(_VERLS_ENTRIES):
        stack = stack.differing("an entry point other than verl's main_ppo").noting(
            "The script starts its own entry point. Defaults that no config of its own gives are "
            "taken to be verl's. A log of the run, or Hydra's output folder, has the real ones."
        )
    return columns, stack


def arguments_reading(
    arguments: Sequence[str], settings: Mapping[str, Any], folder: Path
) -> Reading:
    """`folder` is where to look for a config that the arguments name."""
    config = own_config(arguments, Places(Path.cwd(), folder.absolute()))
    return _reading(arguments, settings, config)


def _reading(arguments: Sequence[str], settings: Mapping[str, Any], config: OwnConfig) -> Reading:
    columns, stack = read_launch(arguments, settings, config.users_keys)
    if unread := ", ".join(config.missing):
        stack = stack.differing("a config that was not read").noting(
            f"The config {unread} was not found, so verl's usual defaults are taken. "
            "Give its folder as --config-path, or predict from a log of the run."
        )
    return columns, stack


def run_reading(run: PastRun, overrides: Sequence[str], settings: Mapping[str, Any]) -> Reading:
    def read(arguments: Sequence[str], given: Mapping[str, Any]) -> Reading:
        if run.config:
            return read_config(run.config, given, arguments)
        return arguments_reading([*run.arguments, *arguments], given, Path())

    columns, stack = read(overrides, settings)
    if not run.tokens:
        return columns, stack
    tokens = dict(run.tokens)
    as_run, _ = read((), {k: v for k, v in settings.items() if k not in LENGTH_CAPS.values()})
    for mean, cap in LENGTH_CAPS.items():
        if mean in tokens and str(columns.get(cap)) != str(as_run.get(cap)):
            del tokens[mean]
            stack = stack.noting(f"The run had another {cap}, so its lengths are not used.")
    if used := [mean for mean in LENGTH_CAPS if mean in tokens and mean not in settings]:
        lengths = " and ".join(f"{mean} {tokens[mean]:,.0f}" for mean in used)
        stack = stack.noting(f"From the log, as the most of any step: {lengths}.")
    return tokens | columns, stack


def launch_case(
    place: str, reading: Reading, find_model: ModelFinder, revision: str | None = None
) -> Case:
    columns, stack = reading
    named = {"configuration_id": "launch", "workload_id": OWN_WORKLOAD} | columns
    [row] = build_configurations([(place, named)])
    if row.model_id is None:
        raise InputError(Problem("model", "is missing.", "give --model, or model_id."))
    try:
        model = find_model(row.model_id, revision)
    except InputError as error:
        also = "--model or --model-metadata replaces the launch's model."
        problems = (replace(each, fix=f"{each.fix} {also}") for each in error.problems)
        raise InputError(*problems) from None
    case = Case(row, model, stack).with_columns(model_id=model.model_id)
    if "max_model_len" not in columns:
        case = _with_whole_context(case)
    case = with_other_models(case, find_model)
    refuse(refusals(case))
    return case


def _with_whole_context(case: Case) -> Case:
    """verl's default for max_model_len."""
    if context := case.model.max_position_embeddings:
        return case.with_columns(max_model_len=context)
    unknown = "max_model_len left to the model's whole context"
    return replace(case, stack=case.stack.differing(unknown))


def with_other_models(case: Case, find_model: ModelFinder) -> Case:
    """With the critic's and the reward model's own sizes, where they can be found."""
    stack: Stack = case.stack
    critic_id = (
        stack.critic.model_id if stack.critic else dict(stack.critic_changes).get("model_id")
    )
    wanted = (
        ("critic_model", "critic", critic_id if case.row.algorithm == "ppo" else None),
        ("reward_model", "reward model", stack.reward_model and stack.reward_model.model_id),
    )
    found: dict[str, Any] = {}
    for name, role, model_id in wanted:
        try:
            found[name] = find_model(model_id, "main") if model_id else None
        except InputError:
            stack = stack.differing(f"a {role} of unknown size").noting(
                f"The {role} {model_id} was not found, so it is taken as the actor's model. "
                "--model-metadata can give its sizes."
            )
    return replace(case, stack=stack, **found)
