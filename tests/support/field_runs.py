"""Other people's runs, from public logs, put to `predict` as a user would put them."""

import csv
import json
from pathlib import Path

import rlvram

FOLDER = Path(__file__).parents[1] / "data" / "field"
WRONG_VERDICT = {"trained": "no", "gpu_oom": "fits"}


def field_runs():
    """The runs whose GPU is known."""
    with (FOLDER / "runs.csv").open(newline="") as file:
        return [run for run in csv.DictReader(file) if run["accelerator"]]


def predict_run(run, scratch, *, with_release=True, with_lengths=True):
    config = json.loads((FOLDER / "models.json").read_text())[run["model_id"]]["config"]
    model = scratch / run["model_id"]
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(config))
    known = ["accelerator"]
    if with_release:
        known.append("verl_version")
    if with_lengths:
        known += ["mean_prompt_tokens", "mean_response_tokens"]
    overrides = [
        word.replace(f"path={run['model_id']}", f"path={model}")
        for word in run["overrides"].split()
    ]
    [prediction] = rlvram.predict(
        overrides=overrides, **{name: run[name] for name in known if run[name]}
    )
    return prediction
