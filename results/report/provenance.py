"""Where the figures come from: the protocol, the software and the devices, as recorded."""

import shlex
from collections import defaultdict
from datetime import datetime, timezone
from importlib.metadata import version
from itertools import chain

from ...protocols.counts import counted
from ...protocols.secrets import hidden_words
from ..audit.audited_folder import AuditedFolder
from ..store.records import Launch

_PROTOCOL_KEYS = (
    *("protocol_version", "specified_at_utc", "model", "model_revision", "design"),
    *("parent_protocol_sha256", "configurations_sha256", "prediction_seal_sha256"),
    "follows_protocol_sha256",
)


def provenance(audited: AuditedFolder) -> dict[str, str]:
    runs = list(filter(None, map(audited.node_launches, audited.slots)))
    facts: dict[str, str] = {}
    if summary := audited.summary:
        protocol, header = summary.plan.protocol, summary.campaign.header
        stated = {
            "protocol_sha256": header["protocol_sha256"],
            **{key: getattr(protocol, key) for key in _PROTOCOL_KEYS},
            "trainer": ("a stand-in for " if summary.rehearsal else "") + protocol.trainer_name,
            "script": shlex.join(hidden_words(protocol.script or ())),
            "verl_overrides": shlex.join(hidden_words(protocol.verl_overrides)),
            "evaluation_seeds": ", ".join(map(str, protocol.evaluation_seeds)),
            **{f"sha256 of {name}": digest for name, digest in protocol.data_sha256.items()},
            "campaign": f"{header['campaign_id']}, begun {utc(header['created_at'])}",
        }
        facts = {name: value for name, value in stated.items() if value}
    facts |= _launch_facts(runs, audited.on_host) if runs else {}
    return facts | {
        "folder": str(audited.store.root.resolve()),
        "this page": f"rlvram {version('rlvram')}, {utc(datetime.now().timestamp())}",
    }


def utc(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")


def _launch_facts(runs: list[list[Launch]], on_host: bool) -> dict[str, str]:
    """What the launch records say. Each run has one for each node, the head node's first."""
    launches = [run[0] for run in runs]
    versions, models = defaultdict(set), defaultdict(set)
    for launch in chain.from_iterable(runs):
        for name, number in launch["versions"].items():
            versions[name].add(number)
        for device in launch["devices"]:
            models[device["name"]].add(device["uuid"])
    gpus = ", ".join(f"{len(uuids):,} × {name}" for name, uuids in sorted(models.items()))
    software = (f"{name} {' and '.join(sorted(versions[name]))}" for name in sorted(versions))
    intervals = " or ".join(map(str, sorted({launch["interval_ms"] for launch in launches})))
    first = min(launches, key=lambda launch: launch["launched_at"])
    times = dict.fromkeys(map(utc, (first["launched_at"], max(x["launched_at"] for x in launches))))
    command = shlex.join(hidden_words(first["command"]))
    nodes = {launch["node"] for launch in launches if "node" in launch}
    nodes |= {peer["name"] for launch in launches for peer in launch.get("peers", ())}
    return {
        **({"nodes": ", ".join(sorted(nodes))} if nodes else {}),
        "launched": f"{counted(len(launches), 'run')}, {' to '.join(times)}",
        "sampled": f"{'host memory' if on_host else gpus}, every {intervals} ms",
        "versions": ", ".join(software),
        "first command" if len(launches) > 1 else "command": command,
    }
