"""The public data sets behind the built-in workloads, from the hub or from local copies."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...protocols.errors import InputError, Problem, first_line
from ...protocols.reading.encoding import decode
from ...protocols.reading.field_types import plain_key
from ...protocols.reading.tables import read_table

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv")


@dataclass(frozen=True)
class Example:
    """One question with its answer."""

    prompt: str
    ground_truth: str
    index: int  # its place in the source


@dataclass(frozen=True)
class Source:
    """A public data set, and how its rows become prompts."""

    hub_id: str
    hub_config: str
    data_source: str  # picks verl's reward
    question_column: str
    instruction: str
    answer_column: str | None = None
    final_answer: Callable[[str], str | None] = str


def _after_hashes(answer: str) -> str | None:
    match = re.search(r"####\s*(-?[\d.,]+)\s*$", answer)
    return match[1].replace(",", "") if match else None


def _last_boxed(solution: str) -> str | None:
    _, boxed, rest = solution.rpartition("\\boxed")
    if not boxed or not rest.lstrip().startswith("{"):
        return (rest.split("$")[0].strip() or None) if boxed else None
    rest, depth = rest.lstrip(), 0
    for position, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[1:position] or None
    return None


_CODE = Source(
    "deepmind/code_contests",
    "default",
    "rlvram/code",  # verl has no reward of this name, so it can never fall back to executing code
    "description",
    "\n\nSolve this in Python. Read standard input, print the answer, and give one code block.",
)
SOURCES = {
    "gsm8k": Source(
        "openai/gsm8k",
        "main",
        "openai/gsm8k",
        "question",
        ' Work through it in steps, then end with "#### " and the number.',
        "answer",
        _after_hashes,
    ),
    "math": Source(
        "DigitalLearningGmbH/MATH-lighteval",
        "default",
        "DigitalLearningGmbH/MATH-lighteval",
        "problem",
        " Work through it in steps, then put the result in \\boxed{}.",
        "solution",
        _last_boxed,
    ),
    "code_standard": _CODE,
    "longer_prompt_code": _CODE,
}


def read_examples(source: Source, split: str, local: Path | None) -> list[Example]:
    """The split's rows in their order, without those that lack a question or a final answer."""
    columns = [name for name in (source.question_column, source.answer_column) if name]
    files = _split_files(source, split, local) if local else []
    local_rows = (row for path in files for row in _file_rows(path, columns))
    rows = local_rows if files else _hub_rows(source, split, columns)
    examples = []
    for index, row in enumerate(rows):
        question, *answer = (str(row.get(name) or "").strip() for name in columns)
        truth = source.final_answer(answer[0]) if answer else ""
        if question and truth is not None:
            examples.append(Example(question + source.instruction, truth, index))
    if not examples:
        cause = f"has no {split} row with {' and '.join(columns)} as in {source.hub_id}."
        raise InputError(Problem(str(local or source.hub_id), cause, "give that data set's files."))
    return examples


def _hub_rows(source: Source, split: str, columns: list[str]) -> Iterator[Mapping[str, Any]]:
    from datasets import load_dataset

    try:
        # Streamed by column: CodeContests is gigabytes of test cases around its descriptions.
        yield from load_dataset(
            source.hub_id, source.hub_config, split=split, streaming=True, columns=columns
        )
    except Exception as error:  # datasets passes on the errors of several HTTP libraries
        cause = f"could not be read from the hub: {first_line(error)}"
        fix = "use a machine with a network, or give a local copy with --from."
        raise InputError(Problem(source.hub_id, cause, fix)) from None


def _split_files(source: Source, split: str, local: Path) -> list[Path]:
    """One file serves for both splits. A folder may be flat, or laid out as on the hub."""
    if local.is_file() and local.suffix.lower() in SUFFIXES:
        return [local]
    for folder in (local, local / source.hub_config, local / "data"):
        named = [path for path in sorted(folder.glob("*")) if path.name.lower().startswith(split)]
        for suffix in SUFFIXES:
            if files := [path for path in named if path.suffix.lower() == suffix]:
                return files
    fix = f"give a file, or a folder with train* and test* files, ending in {', '.join(SUFFIXES)}."
    raise InputError(Problem(str(local), f"holds no {split} data.", fix))


def _file_rows(path: Path, columns: list[str]) -> list[dict[str, Any]]:
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return [dict(row.cells) for row in read_table(path, columns, columns).rows]
    try:
        if suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            file = ParquetFile(path)
            present = [name for name in file.schema_arrow.names if plain_key(name) in columns]
            rows = file.read(columns=present).to_pylist()
        else:
            text = decode(path.read_bytes(), str(path)).strip()
            lines = (json.loads(line) for line in text.split("\n") if line.strip())
            rows = json.loads(text) if text.startswith("[") else lines
        return [{plain_key(name): value for name, value in row.items()} for row in rows]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"cannot be read as {path.suffix[1:]} rows: {first_line(error)}"
        raise InputError(Problem(str(path), cause, "download or export it again.")) from None
