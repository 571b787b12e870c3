"""Build the case for a user's own launch: from its script, its arguments, or a past run.

Throughout, `stated` holds columns that the user gave to rlvram. They win over the launch's own.
"""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..frameworks.verl.batch_rules import release_problems
from ..frameworks.verl.keys import COLUMN_KEYS, GPUS_PER_NODE, NODES, SETTINGS, VERL_DEFAULTS
from ..frameworks.verl.overrides import Overrides, parse_override
from ..frameworks.verl.releases import verl_release
from ..frameworks.verl.settings.own_config import OwnConfig, Places, own_config
from ..frameworks.verl.settings.reading import read_config, read_launch
from ..frameworks.verl.settings.values import Values, flattened
from ..frameworks.verl.stack import Stack
from ..frameworks.verl.stage_keys import STAGE_COLUMNS
from ..frameworks.verl.which_release import Found, installed_here
from ..protocols.configuration import OWN_WORKLOAD, Configuration, Row
from ..protocols.errors import InputError, Problem, map_or_refuse, refuse
from ..protocols.planning.configuration_rows import build_configurations
from ..protocols.planning.plan import Plan
from ..shell.sbatch_header import Header, parse_header, read_header
from .calibration.refusals import refusals
from .launch_objections import (
    absent_features,
    key_conflicts,
    missing_gpus,
    outdated_rollout,
    script_objections,
    unset_batches,
)
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .unmodelled import Modelled, modelled, refuse_unmodelled

if TYPE_CHECKING:  # the readers of scripts and logs load slowly, so they are imported where used
    from ..frameworks.verl.scripts.reading import Launch, Script
    from .past_runs import PastRun

_NO_MODEL = Problem("model", "is missing.", "give --model, or model_id.")
LENGTH_CAPS = {
    "mean_prompt_tokens": "max_prompt_length",
    "mean_response_tokens": "max_response_length",
}
# These columns describe a run and its GPU, and change nothing that verl is given.
_NO_SETTINGS = {
    *(*LENGTH_CAPS, "longest_prompt_tokens", "model_id", "verl_version", "vllm_version"),
    *("accelerator", "device_capacity_mib", "margin_limit_mib"),
}
_ASK_FOR_GPUS = ("sbatch", "salloc", "srun")
_VERLS_ENTRIES = ("verl.trainer.main_ppo", "verl/trainer/main_ppo.py")


def read_script(path: Path, overrides: Sequence[str], stated: Mapping[str, Any]) -> Modelled:
    from ..frameworks.verl.scripts.installed import found_for
    from ..frameworks.verl.scripts.settings import script_settings

    script = _script_at(path)
    refuse(replace(problem, place=str(path)) for problem in script.unread)
    settings, added = script_settings(script, *overrides), Overrides(overrides)
    values = _values(settings.config, script.overrides).overridden_by(added)
    typed = script.overrides.keys | added.keys
    columns, stack = _read(values, typed, stated, settings.config, found_for(script), script.launch)
    refused = [*script_objections(script, settings), *key_conflicts(values, stated, columns, stack)]
    refused += absent_features(values, settings.config.keys, stack)
    if script.launch.entry.endswith(_VERLS_ENTRIES) and not settings.is_partial:
        refused += unset_batches(values, stated, columns, stack)
        refused += outdated_rollout(values, stack)
    # A user who asks about other GPUs will ask Slurm for them too.
    if "gpu_count" not in stated and added.keys.isdisjoint((GPUS_PER_NODE, NODES)):
        refused += missing_gpus(values, stack, read_header(path), script.launch.variables)
    return columns, stack.objecting(*refused)


def script_headers(path: Path) -> list[Header]:
    """What a script asks of Slurm: in its header, in its commands, and in the scripts it starts."""
    launch = _script_at(path).launch
    commands = (words for words in launch.commands if Path(words[0]).name in _ASK_FOR_GPUS)
    given = [parse_header("", words[1:]) for words in commands]
    return [read_header(path), *given, *map(read_header, launch.files[1:])]


def _script_at(path: Path) -> "Script":
    from ..frameworks.verl.scripts.reading import read_command

    return read_command(["bash", str(path.absolute())], Path.cwd(), os.environ)


def read_arguments(
    words: Sequence[str], stated: Mapping[str, Any], logged_version: str | None = None
) -> Modelled:
    arguments = Overrides(words)
    config = own_config(arguments, Places(Path.cwd(), Path.cwd()))
    found = installed_here()._replace(
        own=config.verl_version, own_config=config.verls_keys, logged=logged_version
    )
    values = _values(config, arguments)
    columns, stack = _read(values, arguments.keys, stated, config, found)
    refused = [*key_conflicts(values, stated, columns, stack)]
    return columns, stack.objecting(*refused, *absent_features(values, config.keys, stack))


def read_run(run: "PastRun", overrides: Sequence[str], stated: Mapping[str, Any]) -> Modelled:
    """The settings of a past run, with its real lengths as far as they still apply."""

    def read(arguments: Sequence[str], given: Mapping[str, Any]) -> Modelled:
        given = {"vllm_version": run.vllm_version, **given} if run.vllm_version else given
        if not run.config:
            return read_arguments([*run.arguments, *arguments], given, run.verl_version)
        # The run may have been made elsewhere, so what is installed here says nothing of it.
        settings = read_config(run.config, given, arguments, Found(logged=run.verl_version))
        columns, stack = modelled(settings, Overrides(arguments).keys)
        absent = absent_features(settings.values, flattened(run.config), stack)
        return columns, stack.objecting(*absent) if arguments else stack

    columns, stack = read(overrides, stated)
    is_as_run = not overrides and stated.keys() <= _NO_SETTINGS
    known = {"may_be_fork": True, "has_trained": is_as_run and bool(run.steps or run.tokens)}
    stack = stack.model_copy(update=known).noting(*run.notes)
    if not run.tokens:
        return columns, stack
    tokens = dict(run.tokens)
    caps = [SETTINGS[cap] for cap in LENGTH_CAPS.values()]
    cap_keys = {key for cap in caps for key in (cap.key, cap.follower)}
    others = [word for word in overrides if parse_override(word).key not in cap_keys]
    try:
        as_run, _ = read(others, {k: v for k, v in stated.items() if k not in LENGTH_CAPS.values()})
    except InputError:  # the log lost a cap, so the user's stands for it
        as_run = columns
    for mean, cap in LENGTH_CAPS.items():
        if mean in tokens and str(columns.get(cap)) != str(as_run.get(cap)):
            del tokens[mean]
            stack = stack.noting(f"The run had another {cap}, so its lengths are not used.")
    if used := [mean for mean in LENGTH_CAPS if mean in tokens and mean not in stated]:
        lengths = " and ".join(f"{mean} {tokens[mean]:,.0f}" for mean in used)
        stack = stack.noting(f"From the log, as the most of any step: {lengths}.")
    for mean in used:  # a fork with several turns adds its tools' output
        cap = LENGTH_CAPS[mean]
        if str(columns.get(cap)).isdecimal() and tokens[mean] > int(columns[cap]):
            columns = columns | {cap: math.ceil(tokens[mean])}
            stack = stack.objecting(
                f"The log's {mean} is above {cap}, so nothing is known to limit that length."
            )
    return tokens | columns, stack


def _values(config: OwnConfig, arguments: Overrides) -> Values:
    return Values(config.users_keys, VERL_DEFAULTS).overridden_by(arguments)


def _read(
    values: Values,
    typed: Collection[str],
    stated: Mapping[str, Any],
    config: OwnConfig,
    found: Found,
    launch: "Launch | None" = None,
) -> Modelled:
    """Read a launch, and note what had to be assumed about its configs and its script."""
    columns, stack = modelled(read_launch(values, stated, found), typed)
    if unread := ", ".join(config.missing):
        stack = stack.differing("a config that was not read").objecting(
            f"The config {unread} was not found, so verl's usual defaults are taken. "
            "Give its folder as --config-path, or predict from a log of the run.",
        )
    if launch:
        stack = stack.noting(*launch.assumptions)
    if "actor_micro_batch" in stated and str(columns.get("use_dynamic_bsz")).lower() == "true":
        budget = COLUMN_KEYS["max_tokens_per_gpu"][0]
        stack = stack.noting(f"With dynamic batches verl ignores the micro batch; set {budget}.")
    is_verls_entry = launch and launch.entry.endswith(_VERLS_ENTRIES)
    if launch and launch.entry and not is_verls_entry:
        stack = stack.differing("an entry point other than verl's main_ppo").noting(
            "The script starts its own entry point. Defaults that no config of its own gives are "
            "taken to be verl's. A log of the run, or Hydra's output folder, has the real ones."
        )
    # Only a script shows all the keys and the entry point, by which a fork is told from a release.
    is_named = stack.release_choice.named and not stack.release_choice.is_rough
    is_release = is_verls_entry and is_named and not (found.own_config or config.users_keys)
    return columns, stack if is_release else stack.model_copy(update={"may_be_fork": True})


def script_cases(
    plan: Plan,
    find_model: ModelFinder,
    overrides: Sequence[str] = (),
    stated: Mapping[str, Any] | None = None,
    site_variables: Mapping[str, str] | None = None,
    script: "Script | None" = None,
) -> list[Case]:
    """A case for each row of a protocol with a `script`: the row's changes on top of the script.

    Give `script` if it has been read already.
    """
    from ..frameworks.verl.scripts.installed import found_for
    from ..frameworks.verl.scripts.paste import overrides_to_paste
    from ..frameworks.verl.scripts.reading import read_command
    from ..frameworks.verl.scripts.settings import script_settings

    protocol, environment = plan.protocol, {**os.environ, **(site_variables or {})}
    words, added = protocol.script or [], [*protocol.verl_overrides, *overrides]
    script = script or read_command(words, plan.path.parent, environment, protocol.script_allow)
    refuse(script.unread)
    config = script_settings(script, *added).config
    scripts_values, last = _values(config, script.overrides), Overrides(added)
    refuse_unmodelled(scripts_values.overridden_by(last))
    found, typed = found_for(script), script.overrides.keys | last.keys

    def case_of(row: Row) -> Case:
        # Keep the older keys that a trial sets to null, since they tell the release of verl.
        pasted = overrides_to_paste(row, script, protocol.allocation_nodes, added)
        changes = Overrides(each for each in pasted if not each.endswith("=null"))
        values = scripts_values.overridden_by(changes).overridden_by(last)
        given = columns_without_keys(row) | {"total_training_steps": row.total_training_steps}
        settings = _read(values, typed, given | dict(stated or {}), config, found, script.launch)
        return script_case(plan, settings, find_model)

    return map_or_refuse(case_of, plan.configurations.values())


def columns_without_keys(row: Row) -> dict[str, Any]:
    """The columns of a script's row that verl has no key for: its name, device and real lengths."""
    return row.model_dump(exclude={*COLUMN_KEYS, *STAGE_COLUMNS, "adaptation"}, exclude_none=True)


def script_case(plan: Plan, settings: Modelled, find_model: ModelFinder) -> Case:
    """Like `launch_case`, for a protocol's script, whose paths start at the protocol's folder."""
    columns, stack = settings
    beside = plan.path.parent / str(columns.get("model_id"))
    if os.path.isfile(beside / "config.json"):  # noqa: PTH113, as the name may be too long
        columns = columns | {"model_id": str(beside)}
    return launch_case(str(plan.path), (columns, stack), find_model, plan.protocol.model_revision)


def launch_case(
    place: str, settings: Modelled, find_model: ModelFinder, revision: str | None = None
) -> Case:
    """Check a launch's columns, and find its models. `place` names it in an error."""
    columns, stack = settings
    named = {"configuration_id": "launch", "workload_id": OWN_WORKLOAD} | columns
    [row] = build_configurations([(place, named)])
    if row.model_id is None:
        raise InputError(_NO_MODEL)
    try:
        model = find_model(row.model_id, revision)
    except InputError as error:
        also = "--model or --model-metadata replaces the launch's model."
        problems = (replace(each, fix=f"{each.fix} {also}") for each in error.problems)
        raise InputError(*problems) from None
    if "max_model_len" not in columns:  # verl then takes the model's whole context
        if context := model.max_position_embeddings:
            row = row.model_copy(update={"max_model_len": context})
        else:
            stack = stack.differing("max_model_len left to the model's whole context")
    return _checked_case(Case(row, model, stack), find_model)


def cases_of(
    rows: Iterable[Configuration],
    stack: Stack,
    find_model: ModelFinder,
    revision: str | None = None,
) -> list[Case]:
    """Find each row's model, and refuse all that the memory model does not cover."""

    def case_of(row: Configuration) -> Case:
        if row.model_id is None:
            raise InputError(_NO_MODEL)
        return _checked_case(Case(row, find_model(row.model_id, revision), stack), find_model)

    return map_or_refuse(case_of, rows)


def _checked_case(case: Case, find_model: ModelFinder) -> Case:
    """Add the sizes of the critic and the reward model, and refuse what cannot be predicted."""
    row, stack = case.row, case.stack
    critic_id = (
        stack.critic.model_id if stack.critic else dict(stack.critic_changes).get("model_id")
    )
    wanted = (
        ("critic_model", "critic", critic_id if row.algorithm == "ppo" else None),
        ("reward_model", "reward model", stack.reward_model and stack.reward_model.model_id),
    )
    found: dict[str, Any] = {}
    for name, role, model_id in wanted:
        try:
            found[name] = find_model(model_id, "main") if model_id else None
        except InputError:
            stack = stack.differing(f"a {role} of unknown size").objecting(
                f"The {role} {model_id} was not found, so it is taken as the actor's model. "
                "--model-metadata can give its sizes.",
            )
    case = replace(case, stack=stack, **found).with_columns(model_id=case.model.model_id)
    refuse(case_problems(case))
    return case


def case_problems(case: Case) -> Iterator[Problem]:
    """Why the case can neither be predicted nor learnt from."""
    if case.row.verl_trainer == "v1":
        yield from release_problems(case.row, verl_release(case.row.verl_version))
    yield from refusals(case)
