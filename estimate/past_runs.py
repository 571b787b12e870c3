"""The settings and token counts of a run that happened, from its log or Hydra's output folder."""

import ast
import codecs
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocols.errors import InputError, Problem
from ..protocols.reading.documents import read_document
from ..results.logs.decoding import utf_8_chunks

LOG_SUFFIXES = (".log", ".out", ".err", ".gz")
MAX_LOG_CHARACTERS = 32 * 2**20  # after this much of a run's log, only its steps are kept
_MAX_LINE_CHARACTERS = 2**20
_MAX_CONFIG_LINES = 20_000
_MAX_FOLDER_LOGS = 5

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONFIG_START = "{'actor_rollout_ref': {"
_PROCESS = re.compile(r"\([^()]{0,80}pid=\d+[^()]{0,40}\)")
_REPEATED = re.compile(r" \[repeated \d+x across cluster\].*")
_CONFIG_LINE = re.compile(r""" +(?:['"{\[]|(?:-?[\d.]+|True|False|None)[,\]])""")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_BANNER = re.compile(r"Error executing job with overrides: (\[.*\])")
_TRACE = re.compile(r"^\++ .{0,2000}?\bmain_ppo\S* (.*)", re.MULTILINE)
_STEP = re.compile(r"step:\d+ - .*")
_METRICS = {
    "mean_prompt_tokens": "prompt_length/mean",
    "longest_prompt_tokens": "prompt_length/max",
    "mean_response_tokens": "response_length/mean",
}


@dataclass(frozen=True)
class PastRun:
    """It has verl's whole config, or else only the arguments of its command."""

    config: Mapping[str, Any] | None = None
    arguments: list[str] = field(default_factory=list)
    tokens: Mapping[str, float] = field(default_factory=dict)  # by column; the most of any step


def read_hydra_folder(folder: Path) -> PastRun:
    """The folder that holds `.hydra`, or that one itself."""
    hydra = folder / ".hydra" if (folder / ".hydra").is_dir() else folder
    if not (hydra / "config.yaml").is_file():
        fix = "give one run's folder, such as outputs/DATE/TIME, or a script or a log."
        raise InputError(Problem(str(folder), "is a folder with no .hydra/config.yaml.", fix))
    config = read_document(hydra / "config.yaml")  # Hydra has applied overrides.yaml to it
    if "actor_rollout_ref" not in config:
        cause = "has no actor_rollout_ref, so it is no config of verl's RL trainer."
        raise InputError(Problem(str(hydra / "config.yaml"), cause, "give another run's folder."))
    logs = sorted(filter(Path.is_file, hydra.absolute().parent.glob("*.log")))[:_MAX_FOLDER_LOGS]
    return PastRun(config, tokens=_token_counts("\n".join(map(log_text, logs))))


def log_text(path: Path) -> str:
    """The log, without colours. It is decoded as `diagnose` decodes it."""
    try:
        with path.open("rb") as stream:
            parts = _needed_parts(codecs.iterdecode(utf_8_chunks(stream), "utf-8", "ignore"))
    except (OSError, ValueError) as error:
        cause = f"cannot be read ({getattr(error, 'strerror', error)})."
        raise InputError(Problem(str(path), cause, "give the path of a readable file.")) from None
    return _COLOUR.sub("", "".join(parts)).lstrip("\ufeff")


def _needed_parts(chunks: Iterator[str]) -> list[str]:
    """Responses grow as training goes on, so the last steps of a long log matter most."""
    parts: list[str] = []
    length, unfinished = 0, ""
    for chunk in chunks:
        text = unfinished[-_MAX_LINE_CHARACTERS:] + chunk.replace("\r", "\n")
        lines, newline, unfinished = text.rpartition("\n")
        if length > MAX_LOG_CHARACTERS and _CONFIG_START in lines:  # a later run begins
            parts, length = [], 0
        if length > MAX_LOG_CHARACTERS:
            parts += [f"{step}\n" for step in _STEP.findall(lines)]
            continue
        parts.append(lines + newline)
        if (length := length + len(chunk)) > MAX_LOG_CHARACTERS and not is_log("".join(parts)):
            break
    return [*parts, unfinished]


def is_log(text: str) -> bool:
    return _CONFIG_START in text or any(each.search(text) for each in (_BANNER, _TRACE, _STEP))


def read_log(text: str, place: str) -> PastRun:
    """A log that holds several runs is read from the last one's settings on."""
    if (start := text.rfind(_CONFIG_START)) >= 0:
        text = text[text.rfind("\n", 0, start) + 1 :]
        if config := _printed_config(text):
            return PastRun(config, tokens=_token_counts(text))
    if arguments := _logged_arguments(text):
        return PastRun(None, arguments, _token_counts(text))
    cause = "shows verl's settings only in part." if start >= 0 else "shows no settings of verl's."
    fix = "give the whole log with its standard output, Hydra's output folder, or the script."
    raise InputError(Problem(place, cause, fix))


def _printed_config(text: str) -> dict[str, Any] | None:
    lines, depth = [], 0
    for line in _config_lines(text):
        lines.append(line)
        code = _QUOTED.sub("", line)
        if (depth := depth + code.count("{") - code.count("}")) <= 0:
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                tree = _NamesAsText().visit(ast.parse("\n".join(lines), mode="eval"))
                return dict(ast.literal_eval(tree))
            break
    return None


def _config_lines(text: str) -> Iterator[str]:
    """Without their prefixes, and without what other processes printed between them."""
    first, *others = text.split("\n", _MAX_CONFIG_LINES)[:_MAX_CONFIG_LINES]
    start = first.index(_CONFIG_START)
    yield _REPEATED.sub("", first[start:])
    process = "".join(_PROCESS.findall(first, 0, start)[:1])
    for line in others:
        rest = line.partition(f"{process} ")[2] if process else line[start:]
        if _CONFIG_LINE.match(rest):
            yield _REPEATED.sub("", rest)


class _NamesAsText(ast.NodeTransformer):
    """Python prints inf and nan as names, which are no literals."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id) if node.id in ("inf", "nan") else node.id)


def _logged_arguments(text: str) -> list[str]:
    """From Hydra's report of an error, or else from the trace of `set -x`."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if banners := _BANNER.findall(text):
            return list(map(str, ast.literal_eval(banners[-1])))
    with suppress(ValueError):
        if commands := _TRACE.findall(text):
            return shlex.split(commands[-1][: 2**17])
    return []


def _token_counts(text: str) -> dict[str, float]:
    steps = "\n".join(_STEP.findall(text))
    counts = {}
    for column, metric in _METRICS.items():
        figures = re.findall(rf" {metric}:(?:np\.\w+\()?(\d{{1,9}}(?:\.\d+)?)", steps)
        if most := round(max(map(float, figures), default=0), 1):
            counts[column] = most
    return counts
