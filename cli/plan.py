"""The `rlvram plan` command."""

import re
import shlex
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..protocols.counts import counted
from .options import campaign_options, json_option, verbose_option
from .output import (
    print_json,
    print_skipped,
    print_table,
    print_warnings,
    say,
    show_or_hint,
    wrapped,
)

if TYPE_CHECKING:
    from ..protocols.planning.plan import Plan
    from ..slurm.site import Site

CLAIMS_SHOWN = 10
VERBOSE_CLAIMS_SHOWN = 100


@click.command()
@campaign_options
@click.option("--commands", "all_commands", is_flag=True, help="Print every run's command.")
@verbose_option
@json_option
def plan_command(
    protocol: str,
    all_commands: bool,
    site_file: Path | None,
    out: Path | None,
    rehearse: bool,
    as_json: bool,
) -> None:
    """Show a protocol's claims, commands and cost ceiling.

    Writes nothing, and needs no GPU, Slurm or data.

    \b
    Example:
      rlvram plan host_capacity
    """
    from ..launch.trainer import trainer_for
    from ..orchestrator.preflight import frozen_notes, script_warnings
    from ..orchestrator.run_context import planned_claims
    from ..protocols.errors import refuse
    from ..protocols.planning.load import load_plan
    from ..protocols.schema import PROSE_KEYS
    from ..results.store.campaign import campaign_folder
    from ..slurm.site import load_site

    plan, site = load_plan(protocol), load_site(site_file)
    refuse(trainer_for(plan, site).plan_problems())
    folder = campaign_folder(plan, site.campaigns_folder, out, rehearse)
    wanted = None if as_json or all_commands else VERBOSE_CLAIMS_SHOWN
    claims = list(islice(planned_claims(plan, site, folder, rehearse), wanted))
    notes = plan.warnings + frozen_notes(plan, site) + script_warnings(plan, site)
    cap = plan.protocol.resource_cap
    described = {
        "name": plan.name,
        "protocol_sha256": plan.protocol_sha256,
        "folder": str(folder),
        "pairs": plan.pair_count,
        "runs": plan.run_count,
        "max_runs": plan.most_runs,
        "configurations": list(plan.configurations),
        "max_reserved_gpu_hours": plan.max_reserved_gpu_hours,
        "gpu_hour_cap": cap.maximum_reserved_gpu_hours,
        "max_concurrent_allocations": cap.max_concurrent_allocations,
        "prose": {key: text for key in PROSE_KEYS if (text := getattr(plan.protocol, key))},
        "notes": notes,
        "claims": claims,
    }
    if not as_json:
        _print_plan(plan, described, all_commands)
    outlook = script_outlook(plan, site, show=not as_json)
    if as_json:
        print_json(described | outlook)
    print_warnings(notes)


def _print_plan(plan: "Plan", described: dict[str, Any], all_commands: bool) -> None:
    protocol, cap, claims = plan.protocol, plan.protocol.resource_cap, described["claims"]
    unit = "pair" if plan.pair_count else "claim"
    size = f"{counted(plan.run_count, 'run')}, {counted(len(plan.configurations), 'configuration')}"
    say(f"{plan.name}: {counted(len(plan.claims), unit)}, {size}", style="bold")
    say(
        f"At most {plan.max_reserved_gpu_hours:.4g} GPU-hours, of a cap of "
        f"{cap.maximum_reserved_gpu_hours:g}: "
        f"{plan.most_allocations:,} × {counted(protocol.allocation_gpus, 'GPU')} × "
        f"{cap.wall_minutes_per_allocation} min, {plan.most_at_once} at a time."
    )
    if protocol.search:
        say(f"A search chooses which claims run, to maximize {protocol.search.maximize}.")
    say(f"Campaign folder: {described['folder']}\n")
    runs = [(claim, run) for claim in claims for run in claim["runs"]]
    more = len(claims) > CLAIMS_SHOWN and show_or_hint("more claims")
    shown = VERBOSE_CLAIMS_SHOWN if more else CLAIMS_SHOWN
    print_table(
        {
            "claim": str(claim["index"]),
            "seed": str(claim["seed"]),
            "configuration": run["configuration_id"],
            "GPUs": ",".join(map(str, run["ordinals"])) if protocol.vendor.is_gpu else None,
        }
        for claim, run in runs
        if claim["index"] < shown
    )
    if len(plan.claims) > shown:
        say(f"... and {len(plan.claims) - shown:,} more claims; --json lists them all.")
    if show_or_hint("the protocol's hash and prose"):
        say(f"\nprotocol_sha256 {plan.protocol_sha256}")
        for key, text in described["prose"].items():
            say(wrapped(f"{key}: {text}", indent=2))
    if all_commands or show_or_hint("the first run's command"):
        hint = "" if all_commands else " (--commands prints them all)"
        for claim, run in runs if all_commands else runs[:1]:
            say(f"\nClaim {claim['index']}, {run['configuration_id']}{hint}:")
            say(" ".join(map(_shell_word, run["command"])))


def _shell_word(word: str) -> str:
    """Quote a word for a shell, in double quotes if that keeps Hydra's single quotes readable."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def script_outlook(plan: "Plan", site: "Site", show: bool, stderr: bool = False) -> dict[str, Any]:
    """Find what a script's job asks Slurm for and which commands a trial skips; print if `show`."""
    from ..launch.trainer import trainer_for
    from ..slurm.request import slurm_choices, slurm_line

    skipped = trainer_for(plan, site).skipped_commands()
    if show and plan.protocol.script:
        if line := slurm_line(plan, site):
            say(line, stderr=stderr)
        print_skipped("A trial skips these commands, unless --allow names them:", skipped, stderr)
    return {"skipped": skipped, "slurm": slurm_choices(plan, site)}
