"""The `rlvram fit` command."""

import sys
from dataclasses import asdict
from typing import Any

import click

from ..protocols.vendors import VENDORS
from .fit_answer import print_fit_answer
from .fit_outlook import outlook_keys, print_outlook
from .options import (
    PATH,
    allow_option,
    executor_option,
    json_option,
    out_option,
    site_option,
    verbose_option,
    within_option,
)
from .output import print_json, print_warnings, say
from .plan import script_outlook
from .run import exit_code_of, run_plan

_COUNT = click.IntRange(1, 10**9)


def _columns(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """Parse the values of --vary or --set."""
    from ..protocols.reading.field_types import guess_type

    columns: dict[str, Any] = {}
    for text in given:
        column, _equals, values = text.partition("=")
        if not values.strip(", "):
            raise click.BadParameter(f"{text!r} should be {option.metavar}")
        several = [guess_type(value) for value in values.replace(",", " ").split()]
        if option.name == "varied":  # a column that is named twice has the values of both
            columns.setdefault(column.strip(), []).extend(several)
        else:
            columns[column.strip()] = guess_type(values.strip())
    return columns


@click.command()
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1)
@click.option(
    "--maximize",
    default="tokens_per_second",
    show_default=True,
    metavar="COLUMN",
    help="Maximize speed, or a numeric column.",
)
@within_option
@click.option("--whole-runs", is_flag=True, help="No probes: one start-up for each candidate.")
@click.option(
    "--max-gpu-hours",
    type=click.FloatRange(0, 1e9),
    metavar="H",
    help="Cost ceiling of all the search's allocations.",
)
@click.option(
    "--max-runs",
    type=_COUNT,
    metavar="N",
    help="Start-ups. [default: 10, or more if the hours allow]",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=1,
    show_default=True,
    metavar="N",
    help="Seeds that the answer must pass. Near the limit, at least 3.",
)
@click.option(
    "--vary",
    "varied",
    multiple=True,
    callback=_columns,
    metavar="COLUMN=A,B",
    help="Try these values. Repeatable.",
)
@click.option(
    "--set",
    "fixed",
    multiple=True,
    callback=_columns,
    metavar="COLUMN=VALUE",
    help="Give a column this value in every run. Repeatable.",
)
@allow_option
@click.option("--force-response-length", is_flag=True, help="Run every response to its cap.")
@click.option(
    "--run-minutes", type=_COUNT, metavar="N", help="Time limit of a run. [default: the time left]"
)
@click.option(
    "--device",
    type=click.Choice(list(VENDORS)),
    help="Use host for verl on a CPU. [default: the GPU's vendor]",
)
@click.option(
    "--accelerator",
    metavar="NAME",
    help="The GPU. [default: this machine's, or the script's #SBATCH line's]",
)
@click.option(
    "--capacity-mib", type=_COUNT, metavar="N", help="Memory of one GPU, if it is not a known one."
)
@click.option(
    "--limit-mib", type=_COUNT, metavar="N", help="Margin limit. [default: 95% of the capacity]"
)
@click.option("--gpus", type=_COUNT, metavar="N", help="[default: the script's]")
@click.option("--cpus", type=_COUNT, metavar="N", help="CPUs of a run.")
@click.option("--host-memory-mib", type=_COUNT, metavar="N", help="Host memory of a run.")
@executor_option(
    default="local",
    show_default=True,
    help="Run on this machine or in this allocation, or queue a Slurm job.",
)
@site_option
@out_option
@click.option("--no-wait", is_flag=True, help="Return once the search is submitted.")
@click.option("--dry-run", is_flag=True, help="Run nothing: show the cost, and what a trial skips.")
@click.option("-y", "--yes", is_flag=True, help="On a terminal, start without asking.")
@verbose_option
@json_option
def fit_command(dry_run: bool, yes: bool, as_json: bool, **options: Any) -> None:
    """Find your verl script's fastest settings that fit, in one allocation.

    It probes each stage inside SCRIPT's own trainer, in this folder and with any ARGUMENTS, and
    proves the answer in a fresh run. A trial runs only the script's launch and what prepares it,
    and writes to none of your files. Running the command again goes on from its records. Exits
    with 1 if it has no answer.

    \b
    Example:
      rlvram fit run_grpo.sh --accelerator H100 --dry-run
      rlvram fit run_grpo.sh --accelerator H100 --executor slurm --within 90m
    """
    from ..frameworks.verl.scripts.reading import one_reading
    from ..orchestrator.authoring.fit.candidates import FitRequest
    from ..orchestrator.authoring.fit.recommendation import Recommendation, recommendation
    from ..orchestrator.authoring.fit.search_protocol import (
        checked_search,
        draft_search,
        frozen_search,
    )
    from ..orchestrator.authoring.script_protocol import Resources
    from ..orchestrator.preflight import script_warnings
    from ..slurm.site import load_site

    where = {name: options.pop(name) for name in ("out", "site_file", "no_wait")}
    site = load_site(where["site_file"])
    options["is_local"] = options.pop("executor") == "local"
    within_minutes, minutes = options.pop("within_minutes"), options.pop("run_minutes")
    chosen = {name: options.pop(name) for name in vars(Resources()) if name in options}
    resources = Resources(**chosen, payload_seconds=minutes and minutes * 60)
    if options.pop("force_response_length"):
        options["fixed"]["force_response_length"] = True
    click.get_current_context().with_resource(one_reading())
    request = FitRequest(resources=resources, **options)
    draft = draft_search(request, site, within_minutes, waits=not where["no_wait"])
    if not dry_run:
        draft = checked_search(draft, site, where["out"])
    print_outlook(draft, stderr=as_json or not dry_run)
    outlook = script_outlook(draft, site, show=True, stderr=as_json or not dry_run)
    print_warnings(draft.warnings)
    if dry_run:
        print_warnings(missing := script_warnings(draft, site))
        if as_json:
            described = {
                "ok": True,
                "dry_run": True,
                "protocol": draft.protocol.model_dump(mode="json", exclude_unset=True),
                "notes": [*draft.warnings, *missing],
            }
            print_json(described | outlook_keys(draft) | asdict(Recommendation()) | outlook)
        return
    if not yes and not draft.is_frozen and sys.stdin.isatty():
        click.confirm("Start it?", abort=True, err=True)
    plan = frozen_search(draft, site)
    summary, has_waited = run_plan(plan, placed=draft.placed, rehearse=False, **where)
    found = recommendation(summary, draft.script)
    if as_json:
        audited = summary.as_json()
        own = {
            "protocol": str(draft.path),
            "skipped": summary.skipped or outlook["skipped"],
            "notes": list(dict.fromkeys([*audited["notes"], *draft.warnings])),
            "allocation_costs": audited["allocations"],  # here `allocations` is their number
        }
        described = audited | outlook_keys(draft) | asdict(found) | outlook | own
        print_json(described, exact=["overrides"])
    elif has_waited:
        print_fit_answer(summary, found)
    if has_waited:
        sys.exit(exit_code_of(summary) or int(found.overrides is None))
    say("Run this command again for the answer.", stderr=True)
