import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...protocols.vendors import VENDORS
from ..options import PATH, json_option
from ..output import figure, print_json, print_table, print_warnings, say

if TYPE_CHECKING:
    from ...monitors.trace.read import Floats
    from ...orchestrator.measure import Measured

SPARKLINE_WIDTH = 50


@click.command("measure", context_settings={"allow_interspersed_args": False})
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
@click.option("--timeout", type=float, metavar="S", help="End the command after S seconds.")
@click.option(
    "--device",
    type=click.Choice(list(VENDORS), case_sensitive=False),
    default="nvidia",
    show_default=True,
    help="The visible GPUs, or the command's own host memory.",
)
@json_option
def command(
    argv: tuple[str, ...],
    out: Path | None,
    limit_mib: float | None,
    interval_ms: int,
    timeout: float | None,
    device: str,
    as_json: bool,
) -> None:
    """Measure the peak memory of any one command.

    Exits with 1 unless the command completes, within --limit-mib if that is given.

    \b
    Example:
      rlvram measure --out trial -- python train.py
    """
    from ...launch.supervisor.descendants import Descendants
    from ...orchestrator.measure import measure_command

    measured = measure_command(
        argv,
        out=out,
        limit_mib=limit_mib,
        interval_ms=interval_ms,
        timeout_seconds=timeout,
        device=device,
        echo_to=2 if as_json else 1,
        descendants=Descendants(),
    )
    if as_json:
        print_json(measured.as_json())
    else:
        _print_measurement(measured)
    over_limit = limit_mib is not None and measured.state != "within_margin"
    sys.exit(1 if over_limit or not measured.completed else 0)


def sparkline(values: "Floats", top: float) -> str:
    """Each character shows the largest sample that it covers, so no peak is hidden."""
    import numpy as np

    blocks = "▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else "_.-:=+*#"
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
        name = "host " if shown["device"] == "host" else f"GPU {device['index']}"
        line = sparkline(measured.evidence.trace.used_mib[:, number], shown["peak_mib"] or 0)
        say(f"{name} {line} {figure(result['devices'][number]['peak_mib'])} MiB")
    if len(result["stages"]) > 1:
        rows = ((stage, figure(mib)) for stage, mib in result["stages"].items())
        print_table(("stage", "peak MiB"), rows, right=["peak MiB"])
    if result["detail"]:
        say(result["detail"][:300])
    if result["diagnosis"]:
        say(result["diagnosis"]["advice"], wrap=True)
    print_warnings(result["notes"])
    if measured.folder:
        say(f"Evidence: {measured.folder}")
