"""The settings and token counts of an earlier verl run, from its log or Hydra's output folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..frameworks.log_format import both_ends
from ..frameworks.verl.log_reader import CONFIG_START, STEP_LINE, LoggedSettings
from ..frameworks.verl.log_steps import Step
from ..protocols.errors import InputError, Problem
from ..protocols.reading.documents import read_document
from ..results.logs.decoding import log_chunks
from .metadata.model_metadata import ModelMetadata

MAX_BYTES_BEFORE_VERL = 32 * 2**20  # a file that shows nothing of verl by then is not read further
_LOG_SUFFIXES = (".log", ".out", ".err", ".gz")
_LINE_END_BYTES = 2**19
_MAX_FOLDER_LOGS = 5
_STEPS = re.compile(f"{STEP_LINE}.*".encode())
_METRIC_BY_COLUMN = {
    "mean_prompt_tokens": "prompt_length/mean",
    "longest_prompt_tokens": "prompt_length/max",
    "mean_response_tokens": "response_length/mean",
}


@dataclass(frozen=True)
class PastRun:
    """What a run left: verl's whole config, or else only the arguments of its command."""

    config: Mapping[str, Any] | None = None
    arguments: list[str] = field(default_factory=list)
    tokens: Mapping[str, float] = field(default_factory=dict)  # by column; the most of any step
    steps: tuple[Step, ...] = ()  # in the order printed
    models: Mapping[str, ModelMetadata] = field(default_factory=dict)  # by the settings' path
    gpu_name: str | None = None  # as NVML spells it
    gpu_total_mib: int | None = None  # CUDA's total, which is a little below NVML's
    verl_version: str | None = None
    vllm_version: str | None = None
    notes: tuple[str, ...] = ()  # what was lost or inferred, as sentences for the user


def read_hydra_folder(folder: Path) -> PastRun:
    """Read a run from the folder that holds `.hydra`, or from `.hydra` itself."""
    hydra = folder / ".hydra" if (folder / ".hydra").is_dir() else folder
    if not (hydra / "config.yaml").is_file():
        fix = "give one run's folder, such as outputs/DATE/TIME, or a script or a log."
        raise InputError(Problem(str(folder), "is a folder with no .hydra/config.yaml.", fix))
    config = read_document(hydra / "config.yaml")  # Hydra has applied overrides.yaml to it
    if "actor_rollout_ref" not in config:
        cause = "has no actor_rollout_ref, so it is no config of verl's RL trainer."
        raise InputError(Problem(str(hydra / "config.yaml"), cause, "give another run's folder."))
    logs = sorted(filter(Path.is_file, hydra.absolute().parent.glob("*.log")))[:_MAX_FOLDER_LOGS]
    counts = [_scan(log)[1] or {} for log in logs]
    most = {name: max(each.get(name, 0) for each in counts) for name in set().union(*counts)}
    return PastRun(config, tokens=most)


def read_log(path: Path) -> PastRun | None:
    """Read the last run in a log. None if neither the file's name nor its text is a log's."""
    if next(log_chunks(path), b"").startswith(b"#!"):
        return None
    logged, tokens = _scan(path)
    if config := logged.config():
        return PastRun(config, tokens=tokens or {})
    if arguments := logged.arguments():
        return PastRun(None, arguments, tokens or {})
    if tokens is None and path.suffix.lower() not in _LOG_SUFFIXES:
        return None
    cause = "shows verl's settings only in part."
    cause = cause if logged.config_lines else "shows no settings of verl's."
    fix = "give the whole log with its standard output, Hydra's output folder, or the script."
    raise InputError(Problem(str(path), cause, fix))


def _scan(path: Path) -> tuple[LoggedSettings, dict[str, float] | None]:
    """The log's settings and its last run's token counts. Those are None if it is not verl's."""
    logged, tokens = LoggedSettings(_LINE_END_BYTES), dict[str, float]()
    unfinished, seen_bytes, is_verls = b"", 0, False
    chunks = log_chunks(path)
    while chunk := next(chunks, b"\n" if unfinished else b""):
        block, _, rest = (unfinished + chunk.replace(b"\r", b"\n")).rpartition(b"\n")
        unfinished, seen_bytes = both_ends(rest, _LINE_END_BYTES), seen_bytes + len(chunk)
        logged.read(block, block)
        _, new_run, block = block.rpartition(CONFIG_START.encode())
        if new_run:
            tokens = {}
        steps = b"\n".join(step[0] for step in _STEPS.finditer(block)).decode(errors="ignore")
        for column, metric in _METRIC_BY_COLUMN.items():
            figures = re.findall(rf" {metric}:(?:np\.\w+\()?(\d{{1,9}}(?:\.\d+)?)", steps)
            if most := round(max([tokens.get(column, 0), *map(float, figures)]), 1):
                tokens[column] = most
        is_verls = is_verls or bool(steps) or logged.shows_settings
        if seen_bytes > MAX_BYTES_BEFORE_VERL and not is_verls:
            break
    return logged, tokens if is_verls else None
