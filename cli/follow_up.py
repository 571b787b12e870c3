"""The `rlvram follow-up` command."""

import shlex
from collections import Counter
from pathlib import Path

import click

from .options import PATH, campaign_argument, json_option
from .output import print_json, print_warnings, say, wrapped

_SLOT_KEYS = ("configuration_id", "seed", "reason")


@click.command("follow-up")
@campaign_argument
@click.option("--out", type=PATH, required=True, metavar="FILE", help="The new protocol.")
@json_option
def follow_up_command(folder: Path, out: Path, as_json: bool) -> None:
    """Write a new protocol for the slots that stayed unresolved.

    It records the campaign's hash, keeps its trainer and resources, and repeats no resolved
    slot. If nothing is unresolved, nothing is written.

    \b
    Example:
      rlvram follow-up study --out again.json
      rlvram run again.json --out again
      rlvram report study again
    """
    from ..orchestrator.authoring.follow_up import write_follow_up

    written = write_follow_up(folder, out.expanduser().absolute())
    plan, parent = written.plan, written.parent.plan
    print_warnings(notes := plan.warnings if plan else [])
    if as_json:
        described = {
            "path": str(plan.path) if plan else None,
            "protocol_sha256": plan.protocol_sha256 if plan else None,
            "parent_protocol_sha256": parent.protocol_sha256,
            "follows_protocol_sha256": parent.protocol_sha256,
            "slots": [{key: getattr(slot, key) for key in _SLOT_KEYS} for slot in written.slots],
            "max_reserved_gpu_hours": plan.max_reserved_gpu_hours if plan else 0,
            "notes": notes,
        }
        print_json(described)
    elif plan is None:
        why = "No candidate needs a run" if parent.protocol.search else "Nothing is unresolved"
        say(f"{why}, so no protocol was written.")
    else:
        reasons = Counter(slot.reason for slot in written.slots).most_common()
        say(f"Wrote {plan.path}")
        say(f"It follows {parent.name}, {parent.protocol_sha256[:12]}.")
        say(wrapped(f"Unresolved slots: {', '.join(f'{n:,} {why}' for why, n in reasons)}.", 2))
        say(f"It reserves at most {plan.max_reserved_gpu_hours:,.2f} GPU-hours.")
        say(f"Next: rlvram plan {shlex.quote(str(plan.path))}")
