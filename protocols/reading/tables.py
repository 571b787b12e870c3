"""CSV tables as spreadsheets save them: any delimiter, a title row, empty rows, stray spaces."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError, Problem, nearest, refuse
from .encoding import read_text
from .field_types import plain_key

MAX_ROWS = 100_000
_HEADER_SEARCH_ROWS = 30


@dataclass(frozen=True)
class Row:
    """One row's cells by column, and its file and line for messages."""

    place: str
    cells: dict[str, str]  # blank cells are left out: blank is "not given", never zero


@dataclass(frozen=True)
class Table:
    """A table's named columns, and its rows that are not empty."""

    columns: list[str]
    rows: list[Row]


def read_table(path: Path, known: Collection[str], required: Collection[str] = ()) -> Table:
    """Read a table whose header is the row that names the most `known` columns."""
    text = read_text(path).replace("\u200b", "").replace("\ufeff", "")  # both are invisible
    if text.count("\n") > 20 * MAX_ROWS:  # a spreadsheet may save a million empty rows
        raise InputError(_too_long(path))
    delimiter, header_line, columns = _find_header(text, path, known)
    named = [column for column in columns if column]
    problems = [
        Problem(str(path), f"has the duplicate column {name!r}.", "keep one of them.")
        for name, count in Counter(named).items()
        if count > 1
    ]
    for name in required:
        if name not in named:
            similar = nearest(name, set(named) - set(known), cutoff=0.7)
            fix = f"rename {similar!r} to {name!r}." if similar else "add it to the header row."
            problems.append(Problem(str(path), f"has no column {name!r}.", fix))
    rows = []
    for line, cells in _records(text, delimiter, path):
        if line <= header_line or not any(cells):
            continue
        if plain_key(cells[0]) == columns[0] and list(map(plain_key, cells)) == columns:
            continue  # the header again, as where two tables were joined
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        place = f"{path}, line {line}"
        if any(cells[len(columns) :]):
            fix = f"quote values that hold {delimiter!r}, and write decimals with a point."
            problems.append(Problem(place, "has more cells than the header has columns.", fix))
        pairs = zip(columns, cells, strict=False)
        rows.append(Row(place, {column: cell for column, cell in pairs if column and cell}))
        if len(rows) > MAX_ROWS:
            raise InputError(_too_long(path))
    if not rows:
        problems.append(Problem(str(path), "has a header but no rows.", "add at least one row."))
    refuse(problems)
    return Table(named, rows)


def _too_long(path: Path) -> Problem:
    return Problem(str(path), f"has more than the limit of {MAX_ROWS:,} rows.", "split it.")


def _records(
    text: str, delimiter: str, path: Path, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    # A space after a closing quote would trip the strict parser.
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    try:
        for cells in reader:
            yield reader.line_num, list(map(str.strip, cells))
    except csv.Error as error:
        place = f"{path}, line {reader.line_num}"
        raise InputError(Problem(place, f"is not CSV ({error}).", "check its quotes.")) from None


def _find_header(text: str, path: Path, known: Collection[str]) -> tuple[str, int, list[str]]:
    best_score, best = 0, None
    for delimiter in ",;\t|":
        records = _records(text[:100_000], delimiter, path, strict=False)
        for line, cells in itertools.islice(records, _HEADER_SEARCH_ROWS):
            columns = list(map(plain_key, cells))
            score = sum(column in known for column in columns)
            if score > best_score:
                best_score, best = score, (delimiter, line, columns)
    if best is None:
        fix = f"start it with a row of column names such as {', '.join(list(known)[:3])}."
        raise InputError(Problem(str(path), "has no header row with a known column.", fix))
    return best
