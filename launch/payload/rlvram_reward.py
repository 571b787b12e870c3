"""Rewards for verl that never execute what the model wrote."""

import ast
import re
import warnings
from typing import Any

# For these data sources, verl's own reward runs the response on the node with no sandbox.
EXECUTED_SOURCES = ("codecontests", "apps", "codeforces", "taco")

_CODE_BLOCK = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)


def score_code(data_source: str, solution_str: str, ground_truth: Any, **_: Any) -> float:
    """Score a response: 0 if it is not Python, else 0.25, doubled for input and for output."""
    blocks = _CODE_BLOCK.findall(solution_str)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = ast.parse(blocks[-1] if blocks else solution_str)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return 0.0
    if not program.body:
        return 0.0
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(program)}
    reads, prints = bool(names & {"input", "stdin"}), bool(names & {"print", "stdout"})
    return (0.25, 0.5, 1.0)[reads + prints]


def compute_score(data_source: str, solution_str: str, ground_truth: Any, **extra: Any) -> Any:
    """verl's reward for the data source, unless that would execute the response."""
    if data_source in EXECUTED_SOURCES or data_source == "rlvram/code":
        return score_code(data_source, solution_str, ground_truth)
    from verl.utils.reward_score import default_compute_score

    return default_compute_score(data_source, solution_str, ground_truth, **extra)
