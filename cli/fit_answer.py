"""Print the result of `rlvram fit`."""

import shlex
from typing import TYPE_CHECKING

from .inventory import print_audit_line, print_details, print_summary
from .output import say, wrapped

if TYPE_CHECKING:
    from ..orchestrator.authoring.fit.recommendation import Recommendation
    from ..results.audit.summary import Summary


def print_fit_answer(summary: "Summary", found: "Recommendation") -> None:
    """Lead with the overrides, the gain and the headroom. Only a failed audit comes before them."""
    if not summary.ok:
        print_audit_line(summary)
    print_summary(summary, found.overrides, titled=False)
    if found.held:
        say(
            wrapped(
                f"\nEvery run, that of your own settings too, had your {', '.join(found.held)}."
            )
        )
    if summary.ok:
        say()
        print_audit_line(summary)
    print_details(summary)
    say(f"Pictures: rlvram report {shlex.quote(str(summary.campaign.folder))} --out report.html")
