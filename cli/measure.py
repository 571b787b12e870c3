"""The `rlvram measure` command."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..protocols.vendors import VENDORS
from ..protocols.vocabulary import Label, Reason
from .options import PATH, json_option
from .output import can_draw_blocks, figure, print_json, print_table, print_warnings, say, wrapped

if TYPE_CHECKING:
    from ..monitors.trace.read import Floats
    from ..orchestrator.measure import Measured

SPARKLINE_WIDTH = 50
_YEAR_SECONDS = 365 * 24 * 3600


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
    help="The visible GPUs, or the command's own host memory. [default: this machine's GPUs]",
)
@click.option("--this-node", is_flag=True, help="In a Slurm job, leave out its other nodes.")
@json_option
def measure_command(argv: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure the peak memory of any one command.

    Exits with 1 unless the command completes, within --limit-mib if that is given.

    \b
    Example:
      rlvram measure --out trial -- python train.py
    """
    from ..launch.supervisor.descendants import Descendants
    from ..orchestrator.measure import measure_command

    echo_to = 2 if as_json else 1  # with --json, the command's output goes to standard error
    measured = measure_command(argv, echo_to=echo_to, descendants=Descendants(), **options)
    result, shown = measured.result, measured.as_json()
    if as_json:
        print_json(shown)
    else:
        say()
        _print_headline(shown)
        _print_devices(measured, VENDORS[shown["device"]].is_gpu)
        _print_progress(shown)
        if result["detail"]:
            say(result["detail"][:300])
        if result["diagnosis"]:
            say(wrapped(result["diagnosis"]["advice"]))
        print_warnings(result["notes"])
        if measured.folder:
            say(f"Evidence: {measured.folder}")
    over_limit = options["limit_mib"] is not None and measured.state != Label.WITHIN_MARGIN
    sys.exit(1 if over_limit or not measured.completed else 0)


def print_measure_status(folder: Path, as_json: bool) -> None:
    from ..results.audit.audited_folder import measure_status, open_audited

    status = measure_status(open_audited(folder))
    if as_json:
        print_json(status)
        return
    _print_headline(status)
    _print_progress(status)
    if status["detail"]:
        say(status["detail"][:300])
    print_warnings(status["notes"])


def sparkline(values: "Floats", top: float) -> str:
    """Draw samples as one line. A character shows the largest that it covers, so peaks show."""
    import numpy as np

    blocks = "▁▂▃▄▅▆▇█" if can_draw_blocks() else "_.-:=+*#"
    parts = np.array_split(values, min(SPARKLINE_WIDTH, len(values))) if len(values) else []
    peaks = (np.fmax.reduce(part) for part in parts)
    return "".join(" " if np.isnan(p) else blocks[round(7 * p / (top or 1))] for p in peaks)


def _print_headline(shown: dict[str, Any]) -> None:
    peak = "peak" if shown["completed"] else "partial peak"
    say(
        f"{shown['state']} ({shown['reason']}): {peak} {figure(shown['peak_mib'])} MiB, "
        f"limit {figure(shown['limit_mib'])}, in {_duration(shown['seconds'])}",
        style="bold",
    )


def _print_progress(shown: dict[str, Any]) -> None:
    for node in shown.get("nodes", ()):
        peak = f"{figure(node['peak_mib'])} MiB on GPU {node['peak_gpu']}"
        seen = "no samples" if node["peak_mib"] is None else f"up to {peak}"
        say(f"Node {node['name']}: {seen}{' (missing)' if node['missing'] else ''}")
    if len(shown["stages"]) > 1:
        print_table({"stage": stage, "peak MiB": mib} for stage, mib in shown["stages"].items())
    if shown["stage"] and not shown["completed"]:
        say(f"Latest stage: {shown['stage']}")
    if not shown["steps_done"]:
        return
    pace = f", {shown['step_seconds']:,.4g} s each" if shown["step_seconds"] else ""
    rate = f", {figure(shown['tokens_per_second'])} tokens/s" if shown["tokens_per_second"] else ""
    say(f"Steps: {shown['steps_done']:,}{pace}{rate}")
    say(wrapped(f"Growth: {_growth_words(shown['growth'])}"))
    if limit := shown["growth"]["limit"]:
        say(_limit_sentence(limit, shown["reason"] == Reason.RUNNING))


def _growth_words(growth: dict[str, Any]) -> str:
    by_stage = {stage: each for stage, each in growth["stages"].items() if each["mib_per_step"]}
    fastest_first = sorted(by_stage.items(), key=lambda pair: -pair[1]["mib_per_step"])
    if growing := [pair for pair in fastest_first if pair[1]["mib_per_step"] > 0]:
        return ", ".join(_rate_words(each, f" in {stage}") for stage, each in growing)
    if growth["mib_per_step"] is None:
        return "too few steps to tell"
    return _rate_words(growth) if growth["mib_per_step"] else "none"


def _rate_words(growth: dict[str, Any], in_stage: str = "") -> str:
    from ..results.run.growth import gpu_words

    rate, gpu = f"{growth['mib_per_step']:+,g} MiB a step{in_stage}", growth["gpu"]
    return f"{rate} {gpu_words(gpu['node'], gpu['index'])}" if gpu else rate


def _limit_sentence(limit: dict[str, Any], running: bool) -> str:
    when = f"in step {limit['step']:,}"
    if limit["seconds"] is not None:
        when += f", {_duration(limit['seconds'])} after the start"
    peak = f"peak of {limit['stage']}" if limit["stage"] else "peak"
    if limit["passed"]:
        return f"The {peak} passed the margin limit {when}."
    if running and limit["at"] and limit["seconds"] < _YEAR_SECONDS:
        when += f" ({datetime.fromtimestamp(limit['at']).astimezone():%Y-%m-%d %H:%M %Z})"
    return f"At this rate the {peak} would pass the margin limit {when}."


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def _print_devices(measured: "Measured", are_gpus: bool) -> None:
    ended = measured.evidence.ended
    for node, shift_seconds in measured.evidence.nodes():
        trace, seconds = node.trace, node.trace.seconds + shift_seconds
        # Other nodes start sampling earlier and stop later. Cut that off, to align the lines.
        during = (seconds >= ended["start_seconds"]) & (seconds <= ended["cleaned_seconds"])
        shown = during if measured.evidence.peers else slice(None)
        place = f"{node.launch['node']} " if measured.evidence.peers else ""
        for number, peak_mib in enumerate(trace.device_peaks_mib()):
            name = f"GPU {node.launch['devices'][number]['index']}" if are_gpus else "host "
            line = sparkline(trace.used_mib[shown, number], measured.peak_mib or 0)
            say(f"{place}{name} {line} {figure(peak_mib)} MiB")
