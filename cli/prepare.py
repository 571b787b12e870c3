"""The `rlvram prepare` command."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from ..protocols.errors import InputError, Problem, nearest
from ..protocols.workloads import WORKLOADS, canonical_workload
from .options import json_option, site_option
from .output import print_json, print_problems, print_table, print_warnings, say

DEFAULT_TOKENIZER = "Qwen/Qwen2.5-7B-Instruct"


@click.command()
@click.argument("targets", metavar="PROTOCOL | WORKLOAD...", nargs=-1)
@click.option(
    "--from",
    "sources",
    multiple=True,
    metavar="[WORKLOAD=]PATH",
    help="A local copy of the source data set, in place of the hub.",
)
@click.option(
    "--model",
    metavar="ID_OR_DIR",
    help="With no protocol: the model to fetch and to measure prompts with. "
    f"[default: only the tokenizer of {DEFAULT_TOKENIZER}]",
)
@click.option("--revision", metavar="COMMIT", help="The revision of --model.")
@click.option("--no-weights", is_flag=True, help="Fetch the model's tokenizer only.")
@click.option("--force", is_flag=True, help="Build data files again, even if they exist.")
@site_option
@json_option
def prepare_command(
    targets: tuple[str, ...],
    sources: tuple[str, ...],
    model: str | None,
    revision: str | None,
    no_weights: bool,
    force: bool,
    site_file: Path | None,
    as_json: bool,
) -> None:
    """Build data sets and download the model, for offline nodes.

    Give a protocol, or any of the workloads gsm8k, math, code_standard and longer_prompt_code.
    Data goes under the site's data root and the model into its model cache.

    \b
    Example:
      rlvram prepare host_capacity --site site.yaml
      rlvram prepare gsm8k --from downloads/gsm8k --model models/qwen
    """
    from ..launch.data.prepare import Preparation, built_in_workload
    from ..launch.model_files import find_model
    from ..protocols.planning.load import load_plan
    from ..slurm.site import load_site

    if not targets and not model:
        fix = f"give a protocol, --model, or some of {', '.join(WORKLOADS)}."
        raise InputError(Problem("prepare", "has nothing to prepare.", fix))
    site, plan = load_site(site_file), None
    if len(targets) == 1 and not _means_workload(targets[0]):
        if model or revision:
            cause = "cannot be given with a protocol."
            raise InputError(Problem("--model and --revision", cause, "set them in the protocol."))
        plan = load_plan(targets[0])
        names = [row.workload_id for row in plan.configurations.values()]
    else:
        names = [built_in_workload(target) for target in targets]
    names = list(dict.fromkeys(names))
    preparation = Preparation(
        site, _local_sources(sources, names), force, not no_weights, lambda s: say(s, stderr=True)
    )
    if plan:
        prepared = preparation.for_plan(plan)
    else:
        chosen = find_model(site, model or DEFAULT_TOKENIZER, revision)
        prepared = preparation.for_workloads(names, chosen, fetch=bool(model))
    if as_json:
        print_json({"ok": not prepared.problems, **asdict(prepared)})
    elif not prepared.files and not prepared.models:
        say("This protocol names no data and no model.")
    else:
        if prepared.files:
            print_table(
                {"workload": f.workload_id, "split": f.split, "rows": f.rows, "file": f.action}
                for f in prepared.files
            )
        for folder in dict.fromkeys(Path(file.path).parent for file in prepared.files):
            say(f"Data in {folder}")
        for name, model_folder in prepared.models.items():
            say(f"Model {name} in {model_folder}")
    print_warnings(
        f"{file.path} exists, so --from was not read for it; --force builds it again."
        for file in prepared.files
        if file.action == "kept" and file.workload_id in preparation.local_sources
    )
    print_problems(prepared.problems)
    sys.exit(1 if prepared.problems else 0)


def _means_workload(target: str) -> bool:
    """Whether the argument is a workload's name, or a misspelling of one, and not a protocol."""
    if canonical_workload(target) in WORKLOADS:
        return True
    like_a_file = Path(target).suffix or Path(target).is_file()
    return not like_a_file and bool(nearest(target, WORKLOADS, cutoff=0.7))


def _local_sources(given: Sequence[str], workload_ids: Sequence[str]) -> dict[str, Path]:
    """Parse the values of --from into a path for each workload."""
    sources = {}
    for text in given:
        name, named, path = text.partition("=")
        if named and canonical_workload(name) in WORKLOADS:
            sources[canonical_workload(name)] = Path(path).expanduser()
        elif len(workload_ids) == 1:
            sources[workload_ids[0]] = Path(text).expanduser()
        else:
            cause = f"does not say which workload {text} is for."
            raise InputError(Problem("--from", cause, f"write it as --from gsm8k={text}."))
    return sources
