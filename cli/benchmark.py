"""The `rlvram benchmark` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from .options import PATH, json_option
from .output import print_json, print_table, say


@click.command()
@click.option(
    "--export",
    "folder",
    type=PATH,
    metavar="DIR",
    help="Write the tasks to DIR instead, to answer yourself and check with `score`.",
)
@json_option
def benchmark_command(folder: Path | None, as_json: bool) -> None:
    """Score our estimator and the baselines on published tasks.

    \b
    Example:
      rlvram benchmark
      rlvram benchmark --export tasks
    """
    if folder:
        from ..estimate.benchmark.tasks import export_tasks

        files = list(map(str, export_tasks(folder)))
        if as_json:
            print_json({"files": files})
        else:
            say("\n".join(files))
        return

    from ..estimate.benchmark.run import run_benchmark

    results = run_benchmark()
    if as_json:
        print_json(results)
        return
    for kind, published in results["published"].items():
        scores = {f"{name} (as published)": score for name, score in published.items()}
        for name, score in results[kind].items():
            scores[f"{name} (our version)" if name in published else name] = score
        print_scores(kind, scores)
    print_table(
        {
            "decision, budget 0 to 3": name,
            **{
                key: " ".join(f"{n:g}" for n in score[key])
                for key in ("recall", "approved", "attempts")
            },
            "wrong": max(score["approved_failures"]) + max(score["approved_above_margin"]),
        }
        for name, score in results["decision"].items()
    )
    say()
    _print_unseen("rlvram on an unseen model", results["unseen_model"])
    say()
    _print_unseen("the same, on all rows", results["groups"])
    say()
    print_table(
        {
            "the actor's stage, its model left out": name.rpartition("/")[2],
            "rows": score["scored"],
            "error": f"{score['mean_relative_error']:.1%}",
            "bias": f"{score['bias']:+.1%}",
            "worst": f"{score['worst']:+.1%}",
        }
        for name, score in results["actor_stage"].items()
    )
    say("\nOur scores are retrospective: the formulas were chosen with these rows in view.")


def _print_unseen(title: str, scores: Mapping[str, Any]) -> None:
    print_table(
        {
            title: name.rpartition("/")[2],
            "correct": f"{score['correct']}/{score['total']}",
            "error MiB": score["mae_mib"],
            "usable fits": f"{score['fits_usable']}/{score['usable']}",
            "wrong fits": score["fits_wrongly"],
            "actor": f"{actor['mean_relative_error']:.1%}" if actor else "",
        }
        for name, score in scores.items()
        for actor in [score["stages"].get("actor_update")]
    )


def print_scores(title: str, scores: Mapping[str, Mapping[str, Any]]) -> None:
    print_table(
        {
            title: name,
            "correct": f"{score['correct']}/{score['total']}",
            "approved failing": score["approved_failures"],
            "approved above": score["approved_above_margin"],
            "error MiB": score["mae_mib"],
        }
        for name, score in scores.items()
    )
    say()
