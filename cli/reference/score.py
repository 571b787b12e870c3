from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..options import PATH, json_option
from ..output import figure, print_json, print_table, say


@click.command()
@click.argument("predictions", metavar="PREDICTIONS.csv", type=PATH)
@click.option("--name", default="yours", show_default=True, help="Your method's name.")
@json_option
def command(predictions: Path, name: str, as_json: bool) -> None:
    """Score your own predictions on the published tasks.

    The table has query_id and predicted_state, and may have peak_mib. It answers every transfer
    query, every holdout query, or both.

    \b
    Example:
      rlvram benchmark --export tasks
      rlvram score my_predictions.csv
    """
    from ...estimate.benchmark.scoring import score_file

    scores = score_file(predictions, name)
    if as_json:
        print_json(scores)
        return
    for kind, methods in scores.items():
        if methods:
            print_scores(kind, {name: methods[name], **methods[name]["tracks"]})


def print_scores(title: str, scores: Mapping[str, Mapping[str, Any]]) -> None:
    columns = (title, "correct", "approved failing", "approved above", "error MiB")
    rows = (
        (
            name,
            f"{score['correct']}/{score['total']}",
            str(score["approved_failures"]),
            str(score["approved_above_margin"]),
            figure(score["mae_mib"]),
        )
        for name, score in scores.items()
    )
    print_table(columns, rows, right=columns[1:])
    say()
