"""The `rlvram measure` command."""

import sys
from typing import TYPE_CHECKING, Any

import click

from ...protocols.vendors import VENDORS
from ...protocols.vocabulary import Label
from ..options import PATH, json_option
from ..output import can_draw_blocks, figure, print_json, print_table, print_warnings, say, wrapped

if TYPE_CHECKING:
    from ...monitors.trace.read import Floats
    from ...orchestrator.measure import Measured

SPARKLINE_WIDTH = 50


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--out", type=PATH, metavar="DIR", help="Keep the evidence in this new folder.")
@click.option("--limit-mib", type=float, metavar="N", help="Margin limit. [default: 95% of a GPU]")
@click.option(
    "--interval-ms",
    type=int,
    default=100,
    show_default=True,
    metavar="N",
    help="Time between samples.",
)
@click.option(
    "--timeout", "timeout_seconds", type=float, metavar="S", help="End the command after S seconds."
)
@click.option(
    "--device",
    type=click.Choice(list(VENDORS), case_sensitive=False),
    default="nvidia",
    show_default=True,
    help="The visible GPUs, or the command's own host memory.",
)
@json_option
def measure_command(argv: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure the peak memory of any one command.

    Exits with 1 unless the command completes, within --limit-mib if that is given.

    \b
    Example:
      rlvram measure --out trial -- python train.py
    """
    from ...launch.supervisor.descendants import Descendants
    from ...orchestrator.measure import measure_command

    echo_to = 2 if as_json else 1  # JSON has standard output to itself
    measured = measure_command(argv, echo_to=echo_to, descendants=Descendants(), **options)
    if as_json:
        print_json(measured.as_json())
    else:
        _print_measurement(measured)
    over_limit = options["limit_mib"] is not None and measured.state != Label.WITHIN_MARGIN
    sys.exit(1 if over_limit or not measured.completed else 0)


def sparkline(values: "Floats", top: float) -> str:
    """Each character shows the largest sample that it covers, so no peak is hidden."""
    import numpy as np

    blocks = "▁▂▃▄▅▆▇█" if can_draw_blocks() else "_.-:=+*#"
    parts = np.array_split(values, min(SPARKLINE_WIDTH, len(values))) if len(values) else []
    peaks = (np.fmax.reduce(part) for part in parts)
    return "".join(" " if np.isnan(p) else blocks[round(7 * p / (top or 1))] for p in peaks)


def _print_measurement(measured: "Measured") -> None:
    result, shown = measured.result, measured.as_json()
    peak = "peak" if shown["completed"] else "partial peak"
    say(
        f"\n{result['state']} ({result['reason']}): {peak} {figure(shown['peak_mib'])} MiB, "
        f"limit {figure(shown['limit_mib'])}, in {result['seconds']:.1f} s",
        style="bold",
    )
    for number, device in enumerate(measured.evidence.launch["devices"]):
        name = f"GPU {device['index']}" if VENDORS[shown["device"]].is_gpu else "host "
        line = sparkline(measured.evidence.trace.used_mib[:, number], shown["peak_mib"] or 0)
        say(f"{name} {line} {figure(result['devices'][number]['peak_mib'])} MiB")
    if len(result["stages"]) > 1:
        print_table({"stage": stage, "peak MiB": mib} for stage, mib in result["stages"].items())
    if result["detail"]:
        say(result["detail"][:300])
    if result["diagnosis"]:
        say(wrapped(result["diagnosis"]["advice"]))
    print_warnings(result["notes"])
    if measured.folder:
        say(f"Evidence: {measured.folder}")
