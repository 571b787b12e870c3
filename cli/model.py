"""The `rlvram model` command."""

import click

from .options import json_option
from .output import print_json, print_table, print_warnings


@click.command()
@click.argument("name", metavar="ID_OR_DIR")
@click.option("--revision", metavar="COMMIT", help="A hub model's commit, branch or tag.")
@json_option
def model_command(name: str, revision: str | None, as_json: bool) -> None:
    """Show a model's sizes, without fetching its weights.

    ID_OR_DIR is a hub id, a model's folder or a config.json. Save the JSON to predict on a
    machine with no network.

    \b
    Example:
      rlvram model HuggingFaceTB/SmolLM2-135M-Instruct --json > smol.json
      rlvram predict --model-metadata smol.json --gpus 2
    """
    from ..estimate.metadata.from_checkpoint import find_metadata

    model = find_metadata(name, revision)
    values = model.model_dump() | {"parameter_count": model.parameter_count}
    if not model.shard_header_sha256:
        print_warnings(["There is no checkpoint to read, so the counts follow from the config."])
    print_warnings(f"It has {feature}, which `predict` refuses." for feature in model.refusals)
    print_warnings(
        f"It has {feature}, so predictions are less sure." for feature in model.approximate
    )
    if as_json:
        print_json(values)
        return
    print_table(
        {"key": key, "value": str(value) if isinstance(value, bool) else value}
        for key, value in values.items()
        if isinstance(value, int | str) and key != "config_sha256"
    )
