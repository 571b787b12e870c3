"""Create and open a campaign folder. It is made once, for one protocol."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from ...protocols.configuration import Configuration
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import sha256_of_bytes
from ...protocols.kept_secrets import concealed, revealed
from ...protocols.planning.format_1 import stated
from ...protocols.planning.load import parse_protocol
from ...protocols.planning.open_slots import with_chosen_slots
from ...protocols.planning.plan import Claim, Plan, PlannedRun, count_open_slots
from ...protocols.planning.seals import Predictions, dump_predictions, preregistered_predictions
from ...protocols.schema import SealedPrediction
from ...protocols.vendors import DEFAULT_MAX_GAP_MS
from .files import DRAFT_PREFIX, BrokenRecordError, CachingStore, Store, create_file, numbered
from .lookups import exists
from .records import CHOICES, FORMAT_VERSION, LAUNCH, LOGS, MEASURED_RUN, Choice, Header

HEADER, CONFIGURATIONS, PLAN = "campaign.json", "configurations.json", "plan.json"
RESTORE = "restore it from a copy of the campaign."
_FIRST_DEFAULT_MAX_GAP_MS = 1000


class BrokenCampaignError(InputError):
    """The files that define the campaign are not as they were written."""


@dataclass(frozen=True)
class Campaign:
    """An open campaign folder. Its plan is checked against the header when first used."""

    folder: Path
    header: Header

    @cached_property
    def store(self) -> Store:
        return Store(self.folder, self.header["campaign_id"])

    @property
    def rehearsal(self) -> bool:
        return self.header["rehearsal"]

    @property
    def max_gap_ms(self) -> int:
        """The limit on gaps in a trace. A campaign keeps the default that it began with."""
        protocol = self.sealed_plan.protocol
        if "max_trace_gap_ms" in protocol.model_fields_set:
            return protocol.max_trace_gap_ms
        return self.header.get("default_max_gap_ms", _FIRST_DEFAULT_MAX_GAP_MS)

    @property
    def plan(self) -> Plan:
        """The plan as of now, with the open slots that a search has chosen so far.

        It grows while a search runs. `History.plan` stays in step with the other records.
        """
        if not self.sealed_plan.open_slots:
            return self.sealed_plan
        choices = {}
        with suppress(BrokenRecordError):  # the audit names it
            for number in self.store.numbers(CHOICES):
                choices[number] = self._choices.read(numbered(CHOICES, number))
        return self.plan_after(choices)

    def plan_after(self, choices: Mapping[int, Choice]) -> Plan:
        """The plan with the open slots of these choices, up to the first that is missing."""
        in_order = takewhile(bool, map(choices.get, count(1)))
        return with_chosen_slots(self.sealed_plan, filter(None, in_order))

    @cached_property
    def _choices(self) -> Store:
        return CachingStore(self.folder, self.header["campaign_id"])

    @cached_property
    def sealed_plan(self) -> Plan:
        """The plan as it was stored, whatever has become of the protocol's own files."""
        content, rows, stored = self._definition
        origin = Path(self.header["protocol_origin"])
        protocol = parse_protocol(
            content, self.folder / self.header["protocol_file"], is_stored=True
        )
        return Plan(
            name=self.header["name"],
            path=origin,
            content=content,
            protocol_sha256=self.header["protocol_sha256"],
            protocol=revealed(protocol, origin.parent),
            configurations={
                r["configuration_id"]: Configuration.model_construct(**r) for r in rows
            },
            claims=[_claim(**claim) for claim in stored["claims"]],
            warnings=[],
            # The plans of earlier releases do not state what follows from the protocol.
            open_slots=stored.get("open_slots", count_open_slots(protocol, len(rows))),
        )

    @cached_property
    def predictions(self) -> Predictions:
        return {
            method: {name: SealedPrediction(**one) for name, one in by_id.items()}
            for method, by_id in self._definition[2]["predictions"].items()
        }

    @cached_property
    def _definition(self) -> tuple[bytes, Any, Any]:
        contents, problems = [], []
        for name, digest in _defining_files(self.header):
            path = self.folder / name
            contents.append(path.read_bytes() if exists(path) and path.is_file() else b"")
            if sha256_of_bytes(contents[-1]) != digest:
                cause = "has changed since the campaign began." if contents[-1] else "is missing."
                problems.append(Problem(name, cause, RESTORE))
        if problems:
            raise BrokenCampaignError(*problems)
        return contents[0], json.loads(contents[1]), json.loads(contents[2])


def campaign_folder(plan: Plan, root: Path, out: Path | None, rehearse: bool) -> Path:
    """The folder that the user gave as `out`, or else the protocol's own under `root`."""
    if out:
        return out.expanduser().resolve()
    return root / f"{plan.name}-{plan.protocol_sha256[:12]}{'-rehearsal' if rehearse else ''}"


def is_measure(folder: Path) -> bool:
    return Store(folder).exists(f"{MEASURED_RUN}/{LAUNCH}")


def open_campaign(folder: str | Path) -> Campaign:
    folder = Path(folder).expanduser().absolute()
    try:
        header = Store(folder).read(HEADER)
    except BrokenRecordError:
        raise BrokenCampaignError(Problem(HEADER, "has been edited.", RESTORE)) from None
    if header is None:
        if exists(folder / PLAN) and exists(folder / CONFIGURATIONS):
            raise BrokenCampaignError(Problem(HEADER, "is missing.", RESTORE))
        cause = f"is not a campaign: it has no {HEADER}." if exists(folder) else "does not exist."
        raise InputError(Problem(str(folder), cause, "give the folder that `rlvram run` printed."))
    if header["format_version"] > FORMAT_VERSION:
        cause = f"has format {header['format_version']}; this rlvram reads up to {FORMAT_VERSION}."
        raise InputError(Problem(str(folder), cause, "upgrade rlvram."))
    return Campaign(folder, header)


def folder_problems(folder: Path, plan: Plan, rehearsal: bool) -> list[Problem]:
    """Why this folder cannot hold this campaign. Writes nothing."""
    fix = "give another folder with --out."
    if exists(folder) and not folder.is_dir():
        return [Problem(str(folder), "is a file.", fix)]
    for text, reader in plan.protocol.framework.unsafe_in_paths.items():
        if text in str(folder):
            cause = f"holds {text!r}, which {reader} does not take as text."
            return [Problem(str(folder), cause, fix)]
    # Listed before the header is looked for: a racing task writes the header first.
    present = [n for n in Store(folder).names("") if not n.startswith((DRAFT_PREFIX, "slurm-"))]
    if not exists(folder / HEADER):
        others = [name for name in present if name not in (LOGS, "lost+found")]
        cause = f"is no campaign, and not empty (it holds {', '.join(others[:3])})."
        return [Problem(str(folder), cause, fix)] if others else []
    header = open_campaign(folder).header
    origin = Path(header["protocol_origin"])
    uses_own_folder = plan.protocol.framework.is_users_command or plan.protocol.workloads
    if header["protocol_sha256"] != plan.protocol_sha256:
        cause = f"holds another protocol ({header['name']}, {header['protocol_sha256'][:12]})."
    elif header["rehearsal"] != rehearsal:
        cause = "holds a rehearsal." if header["rehearsal"] else "holds real runs, not a rehearsal."
    elif uses_own_folder and origin.parent.resolve() != plan.path.parent.resolve():
        cause = f"runs the files beside {origin}, not those beside this copy."
        fix = "use the protocol there, or " + fix
    elif not _same_configurations(folder, plan):
        cause = "holds this protocol with other configurations: their table has changed."
        fix = "restore the table, or " + fix
    else:
        return []
    return [Problem(str(folder), cause, fix)]


def ensure_campaign(folder: Path, plan: Plan, rehearsal: bool) -> Campaign:
    """Create the campaign or join it. Any number of tasks may race here."""
    refuse(folder_problems(folder, plan, rehearsal))
    protocol_file = "protocol.json" if plan.path.suffix.lower() == ".json" else "protocol.yaml"
    protocol_copy, protocol = plan.content, parse_protocol(plan.content, plan.path)
    written = protocol.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if (safe := concealed(written, plan.path.parent)) != written:  # it holds a secret
        protocol_file, protocol_copy = "protocol.json", f"{json.dumps(safe, indent=2)}\n".encode()
    configurations = _one_per_line([stated(row) for row in plan.configurations.values()]).encode()
    claims = _one_per_line([asdict(claim) for claim in plan.claims])
    predictions = json.dumps(dump_predictions(preregistered_predictions(plan)))
    open_slots = f'"open_slots": {plan.open_slots},\n' if plan.open_slots else ""
    stored_plan = f'{{"predictions": {predictions},\n{open_slots}"claims": {claims}}}\n'.encode()
    Store(folder).create(
        HEADER,
        Header(
            format_version=FORMAT_VERSION,
            campaign_id=os.urandom(8).hex(),
            name=plan.name,
            rehearsal=rehearsal,
            protocol_file=protocol_file,
            protocol_origin=str(plan.path),
            protocol_sha256=plan.protocol_sha256,
            protocol_copy_sha256=sha256_of_bytes(protocol_copy),
            configurations_sha256=sha256_of_bytes(configurations),
            plan_sha256=sha256_of_bytes(stored_plan),
            default_max_gap_ms=DEFAULT_MAX_GAP_MS,
            skips_commands=True,
            rlvram_version=version("rlvram"),
            created_at=time.time(),
        ),
    )
    campaign = open_campaign(folder)
    contents = protocol_copy, configurations, stored_plan
    for (name, digest), content in zip(_defining_files(campaign.header), contents, strict=True):
        if sha256_of_bytes(content) == digest and not exists(folder / name):
            create_file(folder / name, content)
    refuse(folder_problems(folder, plan, rehearsal))  # another protocol may have won the race
    return campaign


def _defining_files(header: Header) -> list[tuple[str, str]]:
    return [
        (header["protocol_file"], header.get("protocol_copy_sha256", header["protocol_sha256"])),
        (CONFIGURATIONS, header["configurations_sha256"]),
        (PLAN, header["plan_sha256"]),
    ]


def _same_configurations(folder: Path, plan: Plan) -> bool:
    """Whether the plan matches the stored rows. Columns added by later releases are ignored."""
    try:
        rows = json.loads(Store(folder).read_bytes(CONFIGURATIONS) or b"")
        stored = {row["configuration_id"]: row for row in rows}
    except (ValueError, KeyError, TypeError):
        return True  # not written yet, or damaged, which loading the plan reports
    return stored.keys() == plan.configurations.keys() and all(
        stored[name].items() <= row.model_dump().items()
        for name, row in plan.configurations.items()
    )


def _one_per_line(items: list[Any]) -> str:
    return "[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n"


def _claim(index: int, seed: int, workload_id: str, runs: list[dict[str, Any]]) -> Claim:
    planned = (
        PlannedRun(r["configuration_id"], r["gpu_count"], tuple(r["ordinals"])) for r in runs
    )
    return Claim(index, seed, workload_id, tuple(planned))
