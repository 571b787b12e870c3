"""Read CSV as spreadsheets save it: with any delimiter, title rows, empty rows, stray spaces."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, Problem, nearest, refuse
from .encoding import decode, read_bytes
from .field_types import plain_key

MAX_ROWS = 100_000
_HEADER_SEARCH_ROWS = 30


class Row(NamedTuple):
    """One row's cells by column, and its file and line for messages."""

    place: str
    cells: dict[str, str]  # blank cells are left out: blank is "not given", never zero


class Table(NamedTuple):
    """A table's named columns, and its rows that are not empty."""

    columns: list[str]
    rows: list[Row]


def read_table(path: Path, known: Collection[str], required: Collection[str] = ()) -> Table:
    """Read a table whose header is the row that names the most `known` columns."""
    text = decode(read_bytes(path), str(path))
    text = text.replace("\u200b", "").replace("\ufeff", "")  # both are invisible
    too_long = Problem(str(path), f"has more than the limit of {MAX_ROWS:,} rows.", "split it.")
    if text.count("\n") > 20 * MAX_ROWS:  # a spreadsheet may save a million empty rows
        raise InputError(too_long)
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
        if plain_key(cells[-1]) == columns[-1] and list(map(plain_key, cells)) == columns:
            continue  # the header again, as where two tables were joined
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        place = f"{path}, line {line}"
        if any(cells[len(columns) :]):
            fix = f"quote values that hold {delimiter!r}, and write decimals with a point."
            problems.append(Problem(place, "has more cells than the header has columns.", fix))
        filled = dict(itertools.compress(zip(columns, cells, strict=False), cells))
        filled.pop("", None)  # a column without a name
        rows.append(Row(place, filled))
        if len(rows) > MAX_ROWS:
            raise InputError(too_long)
    if not rows:
        problems.append(Problem(str(path), "has a header but no rows.", "add at least one row."))
    refuse(problems)
    return Table(named, rows)


def _records(
    text: str, delimiter: str, path: Path, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row. Equal cells are one object."""
    # The strict parser would refuse a space after a closing quote.
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    strip = functools.cache(str.strip)
    try:
        for cells in reader:
            yield reader.line_num, list(map(strip, cells))
    except csv.Error as error:
        place = f"{path}, line {reader.line_num}"
        raise InputError(Problem(place, f"is not CSV ({error}).", "check its quotes.")) from None


def _find_header(text: str, path: Path, known: Collection[str]) -> tuple[str, int, list[str]]:
    """Find the delimiter, line and columns of the header.

    csv.Sniffer cannot: it guesses from counts, which title rows and decimal commas mislead.
    """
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
