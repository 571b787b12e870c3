"""`suggest` from options or from a script, with the protocol that would confirm its answer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...estimate.advice.suggest import Suggestion, suggest
from ...estimate.inputs import is_script
from ...estimate.predict import prepare_cases
from ...protocols.errors import InputError, Problem
from ...protocols.planning.load import plan_from_content
from ...protocols.planning.plan import Plan
from .confirmation import confirmation_plan
from .script_protocol import requested_gpu, suggested_protocol


def suggestion_with_plan(
    script: Path | None, options: Mapping[str, Any], seeds: int, path: Path
) -> tuple[Suggestion, Plan | None]:
    """`options` are those of `prepare_cases`. The protocol is to be stored at `path`."""
    if script:
        return _for_script(script, dict(options), seeds, path)
    [base], estimator = prepare_cases(**options)
    suggestion = suggest(base, estimator, fixed=options)
    cases = [option.case for option in suggestion.to_run]
    return suggestion, confirmation_plan(cases, seeds, options.get("data"), path) if cases else None


def _for_script(
    script: Path, options: dict[str, Any], seeds: int, path: Path
) -> tuple[Suggestion, Plan | None]:
    if not is_script(script):
        raise InputError(
            Problem(str(script), "is no launch script.", "give yours, or options alone.")
        )
    if not options.keys() & {"accelerator", "device_capacity_mib"}:
        options["accelerator"] = requested_gpu(script)
    [base], estimator = prepare_cases(script, **options)
    # The batch is part of the training's mathematics, so it stays the script's.
    suggestion = suggest(base, estimator, fixed={*options, "train_batch_size"})
    cases = [option.case for option in suggestion.to_run]
    if not cases:
        return suggestion, None
    given = {"model_id" if name == "model" else name for name in options}
    document = suggested_protocol(script, path.parent, base, cases, given, seeds)
    return suggestion, plan_from_content(json.dumps(document, indent=2).encode() + b"\n", path)
