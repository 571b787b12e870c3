"""Write what a search may try inside verl: the start-ups that probe, and the values to try."""

from collections.abc import Mapping
from typing import Any

from ....frameworks.verl.releases import verl_release
from ....frameworks.verl.scripts.batches import Batches
from ....frameworks.verl.scripts.columns import row_columns
from ....frameworks.verl.scripts.reading import Script
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.stage_keys import OLDER_WORKERS, V1_TRAINER
from ....protocols.planning.probing_problems import PROBED_COLUMNS
from ....protocols.probing.stages import RESTART_COLUMNS
from ....protocols.response_lengths import RESPONSE_LENGTH
from ....protocols.search.candidates import SPEED
from .found import find_model_shape
from .request import FitRequest, held_row, parsed_row
from .same_training import release_version
from .start_ups import StartUps

_CRITIC_BUDGETS = {"critic_max_tokens", "critic_forward_max_tokens"}


def probe_space(
    request: FitRequest, script: Script, document: Mapping[str, Any], notes: list[str]
) -> dict[str, Any] | None:
    """Write the protocol's `search.probes`. Call it after `search_rows` has checked the request.

    If the search cannot probe, this gives None and adds the reason to `notes`.
    """
    if request.whole_runs:
        return None
    baseline = held_row(request, document)
    own = Batches(script_settings(script), row_columns(parsed_row("--set", baseline)))
    if reason := _why_not_probed(request, own):
        notes.append(f"The search compares whole runs, since {reason}.")
        return None
    values = {
        column: [row_columns(parsed_row("--vary", baseline | {column: v}))[column] for v in given]
        for column, given in request.varied.items()
    }
    if request.maximize in request.fixed:  # the answer can only be one of the candidates
        values.setdefault(RESPONSE_LENGTH, [own.columns[RESPONSE_LENGTH]])
    held = {column for column in request.fixed if column in PROBED_COLUMNS and column not in values}
    if held & _CRITIC_BUDGETS and own.settings.runner == V1_TRAINER:  # they are one key
        held |= _CRITIC_BUDGETS
    shape = find_model_shape(script, request.fixed.get("model_id"))
    space = StartUps(request, script, document, baseline, own, shape, held, values)
    # A start-up is too dear to spend on a value that verl would refuse.
    held = held | {c for c in values if c in RESTART_COLUMNS and c not in space.restarts}
    return {
        "starts": space.starts(),
        "held": sorted(held),
        "values": {c: space.restarts.get(c, each) for c, each in values.items() if c not in held},
        "restarts": space.restarts,
    }


def _why_not_probed(request: FitRequest, own: Batches) -> str:
    version = release_version(request, own)
    if version and not verl_release(version).has_engine_workers:
        return f"probes need verl 0.8 or later, and the script's is {version}"
    if not version and own.settings.runner == OLDER_WORKERS:
        return "probes need verl 0.8 or later, and the script's settings are those of an older one"
    if request.max_runs == request.seeds:
        return "--max-runs leaves no start-up for probes beside the proof"
    if request.maximize not in (SPEED, RESPONSE_LENGTH):
        return f"probes cannot maximize {request.maximize}"
    can_vary = PROBED_COLUMNS if request.maximize == SPEED else (RESPONSE_LENGTH,)
    if others := [column for column in request.varied if column not in can_vary]:
        goal = "" if request.maximize == SPEED else f" while they maximize {request.maximize}"
        return f"probes cannot vary {others[0]}{goal}"
    return ""
