"""Find the verl, models, data and configs that a script loads, and report those that are missing.

The answer comes from a walkthrough, where payload/rlvram_verl/inputs.py replaces the launch.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ....frameworks.verl.batch_rules import release_problems
from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.launched import with_forced_lengths
from ....frameworks.verl.overrides import Overrides
from ....frameworks.verl.releases import verl_release
from ....frameworks.verl.scripts.held_settings import settings_fingerprint
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.scripts.skipped import has_launch, possible_writers
from ....protocols.errors import Problem
from ....protocols.planning.plan import Plan
from ....protocols.reading.encoding import expand_home
from ....protocols.reading.field_types import HUB_ID
from ....protocols.secrets import hidden
from ....results.store.records import FoundInput
from ....shell.trial.rule import allow_fix
from ....slurm.site import Site
from ...environment import trainer_variables
from ...trainer import SETTINGS, UNSEEN, Inputs
from ...trial.walkthrough import walk_through, walkthrough_root
from .script_orders import forced

_UNSEEN_CONFIG = {"the launch's config": FoundInput(kind=UNSEEN, paths=[], fingerprint="")}
_MODEL = COLUMN_KEYS["model_id"][0]
_ON_ONE_NODE = re.compile(r"/(dev/shm|raid|lscratch|(mnt/|scratch[/_-])?(local|nvme)[^/]*)/")
_LATER = "It is checked in the allocation, before a run starts."
_FIXES = {
    "verl": "install verl there, activate its environment in the script, or set python, container "
    "or setup in the site file.",
    "entry": "run this in the project's folder, or put that folder on PYTHONPATH.",
    "config": "correct --config-name or --config-path; a relative --config-path starts at the "
    "entry point's folder.",
    "override": "correct the override. A key that the config lacks needs a + before it.",
    "empty": "set the variable that gives it.",
    "hub model": "correct it, or download it first with `hf download`.",
}


def find_inputs(
    plan: Plan, site: Site, script: Script, binds: Sequence[Path], in_allocation: bool
) -> Inputs:
    """Walk through the script to find its inputs.

    No allowed command or set-up line runs before the queue, so what they bring is checked later.
    """
    has_own_model = all(row.model_id for row in plan.configurations.values())
    question = {
        "overrides": list(map(forced, plan.protocol.verl_overrides)),
        "skip": [_MODEL] if has_own_model else [],
    }
    variables = {"RLVRAM_INPUTS": json.dumps(question)}
    walk = partial(walk_through, site, plan.protocol, script, variables, binds)
    seen = walk(run_allowed=False)
    if seen.passed_over_allowed and not has_launch(script):
        note = "An allowed command starts verl, so only a run can check its inputs."
        return Inputs(notes=[note], found=dict(_UNSEEN_CONFIG))
    if site.setup and not in_allocation:
        note = "The site's set-up lines may bring verl, the model or the data"
        found = _found(seen.answer, site, "") if seen.answer else {}
        return Inputs(notes=[f"{note}, so those are checked in the allocation."], found=found)
    name_suffix = ""
    lacks_something = seen.answer is None or seen.answer["missing"]
    if in_allocation and lacks_something and seen.passed_over_allowed:
        seen, name_suffix = walk(run_allowed=True), " after the allowed commands"
    if seen.answer is None:
        problem = seen.problem or Problem("script", "does not reach its launch.")
        if in_allocation or seen.is_refused:
            return Inputs(problems=[problem])
        cause = f"{problem.place}: {problem.cause}"
        return Inputs(notes=[f"verl, the model and the data cannot be seen here. {cause} {_LATER}"])
    # The rows are judged by the verl that the script imports, which may not be the site's.
    release, given = verl_release(seen.answer["version"]), Overrides(plan.protocol.verl_overrides)
    rows = (with_forced_lengths(row, given) for row in plan.configurations.values())
    problems, notes = [each for row in rows for each in release_problems(row, release)], []
    for missing in seen.answer["missing"]:
        problem = _problem(script, in_allocation, **missing)
        may_come = seen.passed_over_allowed or _ON_ONE_NODE.match(missing["given"])
        if may_come and not in_allocation:
            notes.append(f"{problem.place}: {problem.cause} {_LATER}")
        else:
            problems.append(problem)
    if seen.answer["has_unseen_config"]:
        notes.append(
            "Only running the entry point shows its config, so a model, data or YAML file that "
            "the script's arguments do not name is not checked."
        )
    is_complete = not (notes or seen.passed_over_allowed)
    to_download = seen.answer["to_download"]
    notes += [
        f"The model {each['id']} is no folder and is not in the cache, so a run will download it."
        for each in to_download.values()
    ]
    found = _found(seen.answer, site, name_suffix, has_variables=not in_allocation)
    return Inputs(problems, notes, found, is_complete, to_download, seen.answer["version"])


def _found(
    answer: Mapping[str, Any], site: Site, name_suffix: str, has_variables: bool = True
) -> dict[str, FoundInput]:
    """The inputs to hold. Variables are left out in an allocation, where nodes may differ."""
    found = {
        name: each
        for name, each in answer["found"].items()
        if not _was_a_copy(each, walkthrough_root(site))
        # Other machines lack a path of unknown use that lies on this node's own disk.
        and not (each["kind"] == "other" and any(map(_ON_ONE_NODE.match, each["paths"])))
    }
    settings = {part: answer["settings"][part] for part in ("arguments", "config")}
    settings = {part: values for part, values in settings.items() if values}
    if has_variables:
        settings["variables"] = trainer_variables(answer["settings"]["variables"])
    for part, values in settings.items():
        name, digest = f"verl's {part}{name_suffix}", settings_fingerprint(values)
        found[name] = FoundInput(kind=SETTINGS, paths=[], fingerprint=digest)
    return found | _UNSEEN_CONFIG if answer["has_unseen_config"] else found


def _problem(
    script: Script, in_allocation: bool, kind: str, name: str, given: str, fault: str
) -> Problem:
    if kind in _FIXES:
        return Problem(f"script, {name}", hidden(f"{given} {fault}."), _FIXES[kind])
    fix = "correct the path, or make it first."
    if writers := possible_writers(script, Path(given)):
        fix = f"make it first, or {allow_fix(writers[0])}"
    if not in_allocation:
        fix += (
            " If only compute nodes have it, give the site file a setup line, such as `true`: "
            "then it is checked in the allocation."
        )
    return Problem(f"script, {name}", f"{given} {fault}.", fix)


def _was_a_copy(found: FoundInput, scratch: Path) -> bool:
    """Whether the script wrote it by a redirection, so that it went with the walkthrough."""
    roots = scratch, scratch.resolve()
    paths = map(Path, found["paths"])
    return any(any(map(path.is_relative_to, roots)) and not path.exists() for path in paths)


def data_file_names(script: Script, *overrides: str) -> list[str]:
    settings = script_settings(script, *overrides)
    lists = (settings.text(key) or "" for key in ("data.train_files", "data.val_files"))
    names = (name for text in lists for name in re.split(r"""\s*[][,'"]\s*""", text))
    return list(dict.fromkeys(filter(None, names)))


def read_warnings(plan: Plan, site: Site, script: Script) -> Iterator[str]:
    """What seems to be missing, from reading alone. A run that is submitted checks it for real."""
    if script.unread or not (folder := script.launch_folder):
        return
    if not (site.container or site.wrapper or _has_verl(site, script, folder)):
        yield "verl was not found beside the script, on PYTHONPATH or in the Python that it uses."
    settings = script_settings(script, *plan.protocol.verl_overrides)

    def is_absent(name: str) -> bool:
        path = folder / expand_home(name)
        return "://" not in name and not os.path.exists(path) and not script.written_text(path)  # noqa: PTH110

    has_own_model = all(row.model_id for row in plan.configurations.values())
    model = "" if has_own_model else settings.text(_MODEL) or ""
    is_hub_id = HUB_ID.fullmatch(model) and is_absent(model.split("/")[0])
    if model and not is_hub_id and is_absent(model):
        yield f"The model {model} was not found."
    if absent := list(filter(is_absent, data_file_names(script, *plan.protocol.verl_overrides))):
        more = f", nor were {len(absent) - 3} more" if absent[3:] else ""
        yield f"The data in {', '.join(absent[:3])} was not found{more}."


def _has_verl(site: Site, script: Script, folder: Path) -> bool:
    roots = [folder, *(folder / name for name in script.python_path.split(os.pathsep))]
    search_path = script.launch.variables.get("PATH") or script.environment.get("PATH")
    words = (word for command in script.launch.commands for word in command)
    pythons = [site.python, shutil.which("python3", path=search_path), ".venv/bin/python"]
    pythons += [word for word in words if re.search(r"/bin/(python[\d.]*|activate)$", word)]
    environments = [(folder / python).parent.parent for python in filter(None, pythons)]
    installed = "lib/python3*/*-packages/verl*"
    return any(os.path.isfile(root / "verl" / "__init__.py") for root in roots) or any(  # noqa: PTH113
        any(each.glob(installed)) for each in filter(os.path.isdir, environments)
    )
