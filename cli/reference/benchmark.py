from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..options import PATH, json_option
from ..output import figure, print_json, print_table, say
from .score import print_scores


@click.command()
@click.option(
    "--export",
    "folder",
    type=PATH,
    metavar="DIR",
    help="Write the queries and their source rows instead, to answer and `score`.",
)
@json_option
def command(folder: Path | None, as_json: bool) -> None:
    """Score our estimator and the reference methods on published tasks.

    \b
    Example:
      rlvram benchmark
      rlvram benchmark --export tasks
    """
    if folder:
        from ...estimate.benchmark.tasks import export_tasks

        files = list(map(str, export_tasks(folder)))
        print_json({"files": files}) if as_json else say("\n".join(files))
        return

    from ...estimate.benchmark.run import run_benchmark

    results = run_benchmark()
    if as_json:
        print_json(results)
        return
    for kind, published in results["published"].items():
        scores = {f"{name} (as published)": score for name, score in published.items()}
        for name, score in results[kind].items():
            scores[f"{name} (our version)" if name in published else name] = score
        print_scores(kind, scores)
    _print_decisions(results["decision"])
    _print_unseen_models(results["unseen_model"])


def _print_decisions(rules: Mapping[str, Any]) -> None:
    rows = []
    for name, score in rules.items():
        wrong = max(score["approved_failures"]) + max(score["approved_above_margin"])
        lists = (score[key] for key in ("recall", "approved", "attempts"))
        rows.append((name, *(" ".join(f"{n:g}" for n in each) for each in lists), str(wrong)))
    print_table(("decision, budget 0 to 3", "recall", "approved", "attempts", "wrong"), rows)
    say()


def _print_unseen_models(models: Mapping[str, Any]) -> None:
    columns = ("rlvram on an unseen model", "correct", "error MiB", "usable fits", "wrong fits")
    rows = (
        (
            name.partition("/")[2],
            f"{score['correct']}/{score['total']}",
            figure(score["mae_mib"]),
            f"{score['fits_usable']}/{score['usable']}",
            str(score["fits_wrongly"]),
        )
        for name, score in models.items()
    )
    print_table(columns, rows, right=columns[1:])
