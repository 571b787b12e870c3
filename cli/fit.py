"""The `rlvram fit` command."""

import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ..protocols.counts import counted
from ..protocols.vendors import VENDORS
from .inventory import print_audit
from .options import (
    PATH,
    allow_option,
    executor_option,
    json_option,
    out_option,
    site_option,
    verbose_option,
)
from .output import figure, print_json, print_warnings, say, wrapped
from .plan import script_outlook
from .run import exit_code_of, run_plan

if TYPE_CHECKING:
    from ..orchestrator.authoring.fit.recommendation import Recommendation
    from ..protocols.planning.plan import Plan
    from ..results.audit.summary import Summary

_COUNT = click.IntRange(1, 10**9)
_SHOWN_VALUES = 12


def _columns(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """Parse the values of --vary or --set."""
    from ..protocols.reading.field_types import guess_type

    columns: dict[str, Any] = {}
    for text in given:
        column, _equals, values = text.partition("=")
        if not values.strip(", "):
            raise click.BadParameter(f"{text!r} should be {option.metavar}")
        several = [guess_type(value) for value in values.replace(",", " ").split()]
        columns[column.strip()] = several if option.name == "varied" else guess_type(values.strip())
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
@click.option("--max-gpu-hours", type=click.FloatRange(0, 1e9), metavar="H", help="Cost ceiling.")
@click.option("--max-runs", type=_COUNT, metavar="N", help="[default: 10, or what the hours allow]")
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=3,
    show_default=True,
    metavar="N",
    help="Seeds that the answer must pass.",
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
@click.option("--run-minutes", type=_COUNT, metavar="N", help="Time limit of a run. [default: 60]")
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
@executor_option(default="local", show_default=True, help="Run on this machine, or on Slurm.")
@site_option
@out_option
@click.option("--no-wait", is_flag=True, help="Return once the search is submitted.")
@click.option("--dry-run", is_flag=True, help="Run nothing: show the cost, and what a trial skips.")
@click.option("-y", "--yes", is_flag=True, help="On a terminal, start without asking.")
@verbose_option
@json_option
def fit_command(dry_run: bool, yes: bool, as_json: bool, **options: Any) -> None:
    """Find your verl script's fastest settings that are proven to fit.

    It writes, freezes, checks and runs a search over SCRIPT, in this folder and with any
    ARGUMENTS. A trial runs only the script's launch and what prepares it, and writes to none of
    your files. Running the command again resumes the search. Exits with 1 if nothing is proven.

    \b
    Example:
      rlvram fit run_grpo.sh --accelerator H100 --dry-run
      rlvram fit run_grpo.sh --accelerator H100 --executor slurm --max-gpu-hours 60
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

    where = {name: options.pop(name) for name in ("out", "executor", "site_file", "no_wait")}
    site = load_site(where["site_file"])
    options["is_local"] = where["executor"] == "local"
    minutes = options.pop("run_minutes")
    chosen = {name: options.pop(name) for name in vars(Resources()) if name in options}
    resources = Resources(**chosen, payload_seconds=minutes and minutes * 60)
    if options.pop("force_response_length"):
        options["fixed"]["force_response_length"] = True
    click.get_current_context().with_resource(one_reading())
    draft = draft_search(FitRequest(resources=resources, **options), site)
    _print_cost(draft, stderr=as_json or not dry_run)
    outlook = script_outlook(draft, site, show=True, stderr=as_json or not dry_run)
    print_warnings(draft.warnings)
    if dry_run:
        print_warnings(missing := script_warnings(draft, site))
        if as_json:
            described = {
                "ok": True,
                "dry_run": True,
                "protocol": draft.protocol.model_dump(mode="json", exclude_unset=True),
                "max_runs": draft.most_allocations,
                "max_reserved_gpu_hours": draft.max_reserved_gpu_hours,
                "notes": [*draft.warnings, *missing],
            }
            print_json(described | asdict(Recommendation()) | outlook)
        return
    shown, draft = draft.configurations, checked_search(draft, site, where["out"])
    print_warnings(draft.warnings)
    if draft.configurations != shown:  # the predictions, which suggest some, may have changed
        say(f"{draft.path.name} goes on with the candidates that it began with.", stderr=True)
        _print_cost(draft, stderr=True)
    if not yes and not draft.path.exists() and sys.stdin.isatty():
        click.confirm("Start it?", abort=True, err=True)
    summary, has_waited = run_plan(frozen_search(draft, site), rehearse=False, **where)
    found = recommendation(summary, draft.script)
    if as_json:
        own = {"protocol": str(draft.path), "skipped": summary.skipped or outlook["skipped"]}
        print_json(summary.as_json() | asdict(found) | outlook | own, exact=["overrides"])
    elif has_waited:
        print_audit(summary)
        _print_recommendation(summary, found)
    if has_waited:
        sys.exit(exit_code_of(summary) or int(found.overrides is None))
    say("Run this command again for the answer.", stderr=True)


def _print_cost(plan: "Plan", stderr: bool) -> None:
    protocol, rows = plan.protocol, plan.configurations.values()
    minutes = protocol.resource_cap.wall_minutes_per_allocation
    each = f"{counted(protocol.allocation_gpus, 'GPU')} of {protocol.device_capacity_mib:,} MiB"
    each = each if protocol.vendor.is_gpu else "a CPU"
    cost = f"At most {plan.max_reserved_gpu_hours:.4g} GPU-hours"
    runs = counted(plan.most_allocations, "run")
    say(f"{cost}: {runs} of {minutes} min, on {each}.", stderr=stderr, style="bold")
    say(f"It chooses among {counted(len(rows), 'candidate')}:", stderr=stderr)
    own, *others = (row.settings() for row in rows)
    for column, value in own.items():
        values = sorted({value, *(row[column] for row in others)} - {None})
        if len(values) > 1:
            listed = ", ".join(map(str, values[:_SHOWN_VALUES]))
            more = ", ..." if len(values) > _SHOWN_VALUES else ""
            say(wrapped(f"  {column}: {listed}{more} (yours: {value})", indent=4), stderr=stderr)


def _print_recommendation(summary: "Summary", found: "Recommendation") -> None:
    if found.overrides is None:
        hint = "See the causes above."
        if not summary.stopped and any(row.eligible_seeds for row in summary.configurations):
            hint = "`rlvram predict` names changes that fit."
        say(f"\nThere are no overrides to paste. {hint}")
        return
    longest, cap = found.longest_response_tokens, found.response_cap_tokens
    if longest and cap:
        say(f"\nThe longest response had {longest:,.0f} tokens, of a cap of {cap:,}.")
    if not (longest and cap and longest >= cap):
        print_warnings(["Longer responses need more memory."])
    if not any(row.force_response_length for row in summary.plan.configurations.values()):
        say("--force-response-length proves the worst case, with every response at its cap.")
    say("\nAdd these after your script's own settings:", style="bold")
    click.echo(" \\\n".join(f"    {shlex.quote(override)}" for override in found.overrides))
    say(f"Headroom: {figure(found.headroom_mib)} MiB below the margin limit, on the highest seed.")
    say(wrapped(_speed_line(summary, found)))


def _speed_line(summary: "Summary", found: "Recommendation") -> str:
    from ..orchestrator.authoring.fit.candidates import BASELINE

    speed, own = found.tokens_per_second, found.own_tokens_per_second
    if speed is None:
        return "Speed: the runs reported none."
    line = f"Speed: {speed:,.4g} tokens/s" if speed < 1000 else f"Speed: {speed:,.0f} tokens/s"
    if found.held:
        line += f" (every run, your own too, has your {', '.join(found.held)})"
    if summary.answer and summary.answer.configuration_id == BASELINE:
        return f"{line}. These are your script's own settings."
    if own:
        return f"{line}, {speed / own:.2f} × your script's own {own:,.1f}."
    states = {slot.state for slot in summary.slots_of[BASELINE]}
    why = "ran out of memory" if "memory_failure" in states else "were not timed"
    return f"{line}. Your script's own settings {why}."
