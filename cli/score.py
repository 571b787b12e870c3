"""The `rlvram score` command."""

from pathlib import Path

import click

from .benchmark import print_scores
from .options import PATH, json_option
from .output import print_json


@click.command()
@click.argument("predictions", metavar="PREDICTIONS.csv", type=PATH)
@click.option("--name", default="yours", show_default=True, help="Your method's name.")
@json_option
def score_command(predictions: Path, name: str, as_json: bool) -> None:
    """Score your own predictions on the published tasks.

    The table has query_id and predicted_state, and may have peak_mib. It answers every transfer
    query, every holdout query, or both.

    \b
    Example:
      rlvram benchmark --export tasks
      rlvram score my_predictions.csv
    """
    from ..estimate.benchmark.scoring import score_file

    scores = score_file(predictions, name)
    if as_json:
        print_json(scores)
        return
    for kind, methods in scores.items():
        if methods:
            print_scores(kind, {name: methods[name], **methods[name]["tracks"]})
