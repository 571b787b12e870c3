"""Line up the configurations of several campaigns by their settings. No result is ever pooled."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...protocols.configuration import Row
from ...protocols.planning.plan import Plan
from ...protocols.secrets import hidden_words
from ..audit.audited_folder import AuditedFolder
from ..audit.slots import LabelledConfiguration
from ..export.configurations import as_run

# These columns describe the device or the data, and do not change a run.
_NOT_MATCHED = {
    *("accelerator", "device_capacity_mib", "margin_limit_mib", "gpu_monitor_interval_ms"),
    *("mean_prompt_tokens", "longest_prompt_tokens", "mean_response_tokens"),
}
Settings = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Match:
    """The configurations that have the same settings."""

    settings: str  # only the settings that differ between matches
    cells: dict[int, list[LabelledConfiguration]]  # by the campaign's number, from 1


def match_configurations(folders: Sequence[AuditedFolder]) -> list[Match]:
    """Group configurations by their settings. Those in several campaigns come first."""
    found: dict[Settings, dict[int, list[LabelledConfiguration]]] = defaultdict(dict)
    for number, summary in enumerate((audited.summary for audited in folders), 1):
        if summary is None:
            continue
        for row in summary.configurations:
            settings = _settings(summary.plan.configurations[row.configuration_id], summary.plan)
            found[settings].setdefault(number, []).append(row)
    shared = frozenset.intersection(*found) if found else frozenset()
    matches = [
        Match(", ".join(map(" ".join, sorted(settings - shared))), cells)
        for settings, cells in found.items()
    ]
    return sorted(matches, key=lambda match: len(match.cells) == 1)


def conditions(audited: AuditedFolder) -> dict[str, str]:
    """What can differ between two campaigns though their configurations match."""
    facts = {"folder": str(audited.store.root)}
    if audited.summary:
        protocol = audited.summary.plan.protocol
        command = None if isinstance(protocol.trainer, str) else protocol.trainer.command
        trainer = protocol.script or command or [protocol.trainer_name]
        stated = {
            "trainer": shlex.join(hidden_words(trainer)),
            "verl_overrides": shlex.join(hidden_words(protocol.verl_overrides)),
            "model_revision": protocol.model_revision,
            "accelerator": protocol.accelerator,
            "allocation_nodes": str(audited.node_count) if audited.node_count > 1 else None,
            "evaluation_seeds": ", ".join(map(str, protocol.evaluation_seeds)),
            "protocol_sha256": audited.summary.plan.protocol_sha256,
        }
        facts |= {name: value for name, value in stated.items() if value}
    return facts


def _settings(row: Row, plan: Plan) -> Settings:
    settings, left_out = as_run(row, plan.protocol).settings(), set(_NOT_MATCHED)
    if not plan.protocol.framework.is_users_command:
        left_out.update(row.model_extra or ())
    if row.model_id and (folder := plan.path.parent / row.model_id).is_dir():
        settings["model_id"] = str(folder.resolve())  # protocols may name it differently
    return frozenset(
        (name, _text(value))
        for name, value in settings.items()
        if value is not None and name not in left_out
    )


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
