"""Freeze a protocol: write a new one that pins its files and seals its predictions."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ...launch.model_files import plan_models
from ...launch.trainer import trainer_for
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import PinnedFile, sha256_of_file, still_holds
from ...protocols.kept_secrets import concealed
from ...protocols.planning.load import SHIPPED, plan_from_document
from ...protocols.planning.pins import OWN_PREFIX, PACKAGE, data_path, pinned_code_path
from ...protocols.planning.plan import Plan
from ...protocols.planning.seals import configurations_sha256, dump_predictions, prediction_seal
from ...results.store.files import create_file
from ...slurm.site import Site
from .predictions import PredictionSources, predictions_for

# Every layer of rlvram is pinned, so that no new folder is missed, but for the parts that cannot
# change what is run, what is sampled or how it is labelled.
_UNPINNED = ("cli", "estimate", "results/report", "results/export")
_CODE = (".py", ".sh")


def frozen_path(plan: Plan) -> Path:
    folder = Path.cwd() if plan.path.parent == SHIPPED else plan.path.parent
    return folder / f"{plan.path.stem}.frozen.json"


def freeze(
    plan: Plan,
    site: Site,
    out: Path,
    sources: PredictionSources,
    extra_files: Sequence[Path] = (),
    pin_data: bool = True,
    planned_from: Sequence[PinnedFile] = (),
    needs_predictions: bool = True,
) -> Plan:
    """Write the frozen protocol to a new file. The plan's warnings say what is not pinned.

    `planned_from` are files that the plan was worked out from, and that must still be the same.
    Without `needs_predictions`, a plan that cannot be predicted is frozen with a note.
    """
    refuse([*_destination_problems(plan, out), *trainer_for(plan, site).plan_problems()])
    document = moved_document(plan, out.parent)
    moved, notes = plan_from_document(document, out), list[str]()
    data, code = _files_to_pin(plan, moved, site, extra_files, pin_data, notes)
    try:
        predictions, origin = predictions_for(plan, site, sources, notes)
    except InputError as error:
        if needs_predictions:
            raise
        predictions, origin = predictions_for(plan, site, replace(sources, built_in=False), notes)
        first = error.problems[0]
        notes.append(f"The search has no prediction to guide it. {first.place}: {first.cause}")
    revision = plan.protocol.model_revision
    if not revision and (models := [m for m in plan_models(plan, site).values() if m.on_hub]):
        if len(models) == 1 and re.fullmatch("[0-9a-f]{40}", models[0].folder.name):
            revision = models[0].folder.name  # the commit that was downloaded
        else:
            notes.append(
                "The model's revision is not pinned: set model_revision, or `prepare` first."
            )
    seal = prediction_seal(predictions, moved.configurations) if predictions else None
    document |= {
        "group": plan.name,
        "specified_at_utc": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "parent_protocol_sha256": plan.protocol_sha256,
        "model_revision": revision,
        "configurations_sha256": configurations_sha256(moved.configurations),
        **origin,
        "prediction_seal_sha256": seal,
        "predictions": dump_predictions(predictions),
        "data_sha256": {name: sha256_of_file(path) for name, path in data.items()},
        "implementation_sha256": {name: sha256_of_file(path) for name, path in code.items()},
    }
    frozen = plan_from_document(concealed(document, out.parent), out)
    refuse(
        Problem(pin["path"], "changed after it was read.", "run this command again.")
        for pin in planned_from
        if not still_holds(pin)
    )
    if not create_file(out, frozen.content):
        refuse(_destination_problems(plan, out))
    return replace(frozen, warnings=frozen.warnings + notes)


def _destination_problems(plan: Plan, out: Path) -> list[Problem]:
    elsewhere = out.parent.resolve() != plan.path.parent.resolve()
    if os.path.lexists(out):
        cause, fix = "exists, and is never overwritten.", "give another name with --out."
    elif out.suffix.lower() != ".json":
        cause, fix = "would hold JSON.", "give a name ending in .json."
    elif elsewhere and (plan.protocol.script or plan.protocol.framework.is_users_command):
        cause, fix = "is not where the trainer's command runs.", f"put it in {plan.path.parent}."
    else:
        return []
    return [Problem(str(out), cause, fix)]


def moved_document(plan: Plan, folder: Path) -> dict[str, Any]:
    """The protocol's keys, with each relative path leading from `folder` to the same file."""

    def moved(name: Any) -> Any:
        if not isinstance(name, str) or Path(name).is_absolute():
            return name
        old = plan.path.parent.resolve() / name.strip().replace("\\", "/")
        return os.path.relpath(old, folder.resolve()) if os.path.lexists(old) else name

    document = plan.protocol.model_dump(mode="json", by_alias=True, exclude_unset=True)
    for key in document.keys() & {"configurations", "original_protocol", "model"}:
        document[key] = moved(document[key])
    for files in document.get("workloads", {}).values():
        files.update({role: moved(name) for role, name in files.items()})
    return document


def _files_to_pin(
    plan: Plan,
    moved: Plan,
    site: Site,
    extra_files: Sequence[Path],
    pin_data: bool,
    notes: list[str],
) -> tuple[dict[str, Path], dict[str, Path]]:
    """The data files and the code files, by the names under which they are pinned."""
    trainer, protocol, folder = trainer_for(moved, site), plan.protocol, moved.path.parent.resolve()
    data = trainer.input_files() if pin_data else {}
    users_code = (n for n in protocol.implementation_sha256 if not n.startswith(OWN_PREFIX))
    earlier = [pinned_code_path(name, plan) for name in users_code]
    for name in protocol.data_sha256 if pin_data else ():
        path = data_path(name, plan, site.data_folder)
        if path == site.data_folder / name and path.is_file():
            data[name] = path
        elif name not in data:
            earlier.append(path)
    notes += [
        f"{path} is missing, so it is no longer pinned." for path in earlier if not path.is_file()
    ]
    others = [*extra_files, *filter(Path.is_file, earlier)]
    code = trainer.code_files() | {os.path.relpath(p.resolve(), folder): p for p in others}
    for kind, files in (("data", data), ("code", code)):
        for name in [name for name, path in files.items() if trainer.may_rewrite(kind, [path])]:
            notes.append(f"{name} is not pinned, as an allowed command may write it in every run.")
            del files[name]
    fix = "run `rlvram prepare` first, or leave the data unpinned with --no-data."
    refuse(
        Problem(str(path), "is missing, so it cannot be pinned.", fix if name in data else "")
        for name, path in (data | code).items()
        if not path.is_file()
    )
    layers = (path.parent for path in PACKAGE.glob("*/__init__.py"))
    own = sorted(path.relative_to(PACKAGE) for layer in layers for path in layer.rglob("*"))
    own = [p for p in own if p.suffix in _CODE and not any(map(p.is_relative_to, _UNPINNED))]
    own.append(Path("estimate/gpus.py"))  # a node's check knows GPUs by this table
    return data, code | {f"{OWN_PREFIX}{path}": PACKAGE / path for path in own}
