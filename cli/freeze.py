"""The `rlvram freeze` command."""

import shlex
from pathlib import Path

import click

from ..protocols.counts import counted
from .options import PATH, json_option, protocol_argument, site_option
from .output import print_json, print_warnings, say, wrapped


@click.command()
@protocol_argument
@click.option("--out", type=PATH, metavar="FILE", help="[default: NAME.frozen.json, beside it]")
@site_option
@click.option(
    "--pin", "extra_files", type=PATH, multiple=True, metavar="FILE", help="Pin this file too."
)
@click.option("--no-data", is_flag=True, help="Leave the data files unpinned.")
@click.option("--no-predictions", is_flag=True, help="Seal none of rlvram's own predictions.")
@click.option(
    "--predictions",
    "tables",
    multiple=True,
    metavar="[METHOD=]CSV",
    help="Also seal your own predictions: configuration_id, predicted_state, optional peak_mib.",
)
@click.option("--calibrate", type=PATH, multiple=True, metavar="DIR", help="As for `predict`.")
@json_option
def freeze_command(
    protocol: str,
    out: Path | None,
    site_file: Path | None,
    extra_files: tuple[Path, ...],
    no_data: bool,
    no_predictions: bool,
    tables: tuple[str, ...],
    calibrate: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Pin a protocol's files and seal its predictions.

    Writes a new protocol that records its parent's hash, and refuses to run once a pinned file
    has changed.

    \b
    Example:
      rlvram freeze study.yaml --site site.yaml
    """
    from ..orchestrator.freeze.pin import freeze, frozen_path
    from ..orchestrator.freeze.predictions import PredictionSources
    from ..protocols.planning.load import load_plan
    from ..slurm.site import load_site

    plan, by_method = load_plan(protocol), {}
    for table in tables:
        method, equals, name = table.partition("=")
        is_named = equals and "/" not in method
        by_method[method if is_named else Path(table).stem] = Path(name if is_named else table)
    if len(by_method) < len(tables):
        raise click.UsageError("Two --predictions name the same method; write METHOD=CSV.")
    path = out.expanduser().absolute() if out else frozen_path(plan)
    sources = PredictionSources(not no_predictions, calibrate, by_method)
    frozen = freeze(plan, load_site(site_file), path, sources, extra_files, not no_data)
    pinned = frozen.protocol
    if as_json:
        print_json(
            {
                "path": str(path),
                "protocol_sha256": frozen.protocol_sha256,
                "parent_protocol_sha256": pinned.parent_protocol_sha256,
                "prediction_seal_sha256": pinned.prediction_seal_sha256,
                "methods": list(pinned.predictions),
                "notes": frozen.warnings,
            }
        )
        print_warnings(frozen.warnings)
        return
    say(f"Wrote {path}")
    say(f"protocol_sha256 {frozen.protocol_sha256}")
    say(
        f"Pinned: {counted(len(frozen.configurations), 'configuration')}, "
        f"{counted(len(pinned.data_sha256), 'data file')}, "
        f"{counted(len(pinned.implementation_sha256), 'code file')}."
    )
    methods_by_counts: dict[tuple[int, int], list[str]] = {}
    for method, predictions in pinned.predictions.items():
        seen = sum(prediction.retrospective for prediction in predictions.values())
        methods_by_counts.setdefault((len(predictions), seen), []).append(method)
    for (count, seen), methods in methods_by_counts.items():
        sealed = f"Sealed: {count} predictions each by {', '.join(methods)}"
        say(wrapped(f"{sealed}; {seen} are retrospective (for settings already measured).", 2))
    print_warnings(frozen.warnings)
    say(f"Next: rlvram doctor {shlex.quote(str(path))}")
