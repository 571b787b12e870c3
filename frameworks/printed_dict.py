"""Rebuild a dict that pprint or json printed, from pieces that may be cut anywhere.

A piece is taken only if it goes on with what came before. What cannot be read is recorded as a gap.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

KeyPath = tuple[str, ...]
LOST: Final = object()  # stands for a value that was printed, and cannot be read
_MOST_DEPTH, _MOST_CHARACTERS, _MOST_TOKENS = 20, 2**21, 5000

_WORDS: dict[str, Any] = {"True": True, "False": False, "None": None}
_WORDS |= {"true": True, "false": False, "null": None}
_WORDS |= {word: float(word) for word in ("inf", "-inf", "nan", "Infinity", "-Infinity", "NaN")}
_NUMBER = re.compile(r"-?\d{1,40}(?P<fraction>(?:\.\d+)?(?:e[-+]\d+)?)")
_BEGUN_NUMBER = re.compile(r"-?(?:\d{1,40}(?:\.\d*)?(?:e[-+]?\d*)?)?")
_TOKEN = re.compile(
    r"""\s*(?:(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")|(?P<sign>[][{}:,])"""
    r"""|(?P<begun>['"].*|[\w.+-]+\Z)|(?P<word>[\w.+-]+)|(?P<other>\S))"""
)
_KEY_LINE = re.compile(r"""( *)(['"])([\w./:@+-]+)\2:""")
_DIGITS = re.compile(r"(?!\d{4}[-/]\d\d|\d\d:\d\d)\d")  # that are no date or time
_ENTRY_START = re.compile(r""" *['"]| +-?\d+(?![\d%])""")
_BEGUN_KEY = re.compile(r"""['"][\w./:@+-]*""")
# An entry is the text between two commas, with s for each string and w for any other value.
_ENTRY = re.compile(r"(?:s:)?(?:\[|\{s:)*(?:s+|w|\{\}|\[\])[]}]*")
_ENDINGS = ("", "w", ":w", "s:w")  # with one of these, the start of an entry becomes a whole one


class Gap(NamedTuple):
    """Keys between these two may be missing. pprint sorts its keys, so that tells which."""

    after: KeyPath
    before: KeyPath | None  # None: up to the end

    def holds(self, path: KeyPath) -> bool:
        return self.after < path and (self.before is None or path < self.before)


@dataclass
class _Level:
    """A dict or list that is still open."""

    items: Any
    path: KeyPath
    column: int  # where pprint starts its keys
    has_own_lines: bool = False

    def takes_next(self, key: str) -> bool:
        return isinstance(self.items, dict) and key > next(reversed(self.items), "")


class PrintedDict:
    """Give it one process's pieces, from the opening brace on, until `is_closed`.

    `is_marked` says that every piece bore the process's mark, so that none is another's output.
    """

    def __init__(self, is_marked: bool, is_json: bool = False) -> None:
        self._is_marked, self._is_json = is_marked, is_json
        self._found: list[dict[str, Any]] = []
        self._levels = [_Level(self._found, (), 0)]
        self._kinds = ""  # of the tokens of the entry so far
        self._values: list[Any] = []
        self._begun = ""  # a token that the last piece may have cut
        self._is_doubtful = False  # other output may have got into that token
        self._gaps: list[Gap] = []
        self._last_path: KeyPath = ()
        self._gap_start: KeyPath | None = None
        self._has_columns = self._follows_blank = False
        self._previous, self._characters = "", 0
        self._blanks = 0  # in the pieces since the last token
        self.is_closed = self.is_finished = False  # a finished one takes no more pieces

    @property
    def value(self) -> dict[str, Any]:
        return self._found[0] if self._found else {}

    @property
    def gaps(self) -> list[Gap]:
        if self.is_closed:
            return self._gaps
        start = self._last_path if self._gap_start is None else self._gap_start
        if self._gaps and not self._has_columns:  # a gap may have hidden the end of a dict
            return [Gap(self._gaps[0].after, None)]
        return [*self._gaps, Gap(start, None)]

    @property
    def open_list(self) -> KeyPath | None:
        """The list in which the printout stops, if it does."""
        lists = (each.path for each in self._levels[1:] if isinstance(each.items, list))
        return next(lists, None)

    def add(self, text: str, is_repeat: bool = False) -> None:
        if self.is_finished:
            return
        if not text.strip() and not self._begun.startswith(("'", '"')):
            self._follows_blank = True
            self._blanks += len(text)
            return
        key_line = _KEY_LINE.match(text)
        if key_line and text == self._previous and text.endswith(","):
            return  # two handlers wrote to one file
        self._previous = text
        if self._kinds or self._begun:
            if self._read(text):
                return
            is_item = isinstance(self._levels[-1].items, list) and _ENTRY_START.match(text)
            if is_repeat or not (key_line or is_item):
                self._is_doubtful |= self._begun[-1:].isdigit() and bool(_DIGITS.match(text))
                return
            self._lose_entry()
        if key_line and not self._is_in_place(len(key_line[1]), key_line[3], is_repeat):
            return
        is_own = not self._found or bool(_ENTRY_START.match(text))
        if not self._read(text, is_own) and text.startswith(" "):
            self._follows_blank = True  # other output may have landed inside an indent

    def _is_in_place(self, indent: int, key: str, is_repeat: bool) -> bool:
        """Hold a line to its indent, which tells if lines that open or close a dict were lost."""
        level, follows_blank, self._follows_blank = self._levels[-1], self._follows_blank, False
        if indent == level.column and isinstance(level.items, dict):
            if self._has_columns and self._blanks > 1:  # they began a line whose rest is lost
                self._open_gap()
            self._has_columns |= indent > 1 and not self._is_json
            level.has_own_lines = True
            return not is_repeat or level.takes_next(key)
        # A cut inside the indent, or after a comma inside a line, leaves an indent that is false.
        has_columns = self._has_columns or (indent > level.column > 1 and not self._is_json)
        may_be_cut = follows_blank and self._gap_start is None  # a gap may hide a dict's end
        if may_be_cut or not has_columns or (indent <= 1 and not level.has_own_lines):
            return not is_repeat or level.takes_next(key)
        if is_repeat:
            return False
        self._open_gap()
        for depth, outer in enumerate(self._levels):
            if outer.column == indent and outer.takes_next(key):
                del self._levels[depth + 1 :]
                return True
        return False

    def _read(self, text: str, is_own: bool = False) -> bool:
        """Take as much of a piece as fits. False, with nothing changed, if it is other output."""
        before = self._kinds, len(self._values), self._begun, self._is_doubtful
        was_cut, line, self._begun = bool(self._begun), self._begun + text, ""
        for token in _TOKEN.finditer(line):
            kind = token.lastgroup or ""
            if token[kind] == "," and self._is_entry(self._kinds):
                self._store_entry()
                is_own = True
            elif not self._take(kind, token[kind], was_cut, text):
                if is_own:
                    self._drop_rest(line[token.start() :])
                    break
                self._kinds, count, self._begun, self._is_doubtful = before
                del self._values[count:]
                return False
            elif token[kind] in "}]" and not self._depth(self._kinds):
                self._store_entry()
            was_cut = False
            if self.is_finished:
                break
        self._follows_blank, self._blanks = line[-1:].isspace(), 0
        self._characters += len(line)
        self.is_finished |= self._characters > _MOST_CHARACTERS
        return True

    def _take(self, kind: str, token: str, was_cut: bool, piece: str) -> bool:
        """Add a token to the entry, if the entry can go on with it."""
        is_string = token[0] in "'\""
        kinds = self._kinds + (token if kind == "sign" else "s" if is_string else "w")
        if kind == "other" or len(kinds) > _MOST_TOKENS or self._depth(kinds) > _MOST_DEPTH:
            return False
        if not any(self._is_entry(kinds + ending) for ending in _ENDINGS):
            return False
        if is_string and was_cut:
            # Any text fits inside a string. One with blanks may be a line of other output.
            suspect = token if not self._is_marked else piece if kind == "begun" else ""
            self._is_doubtful |= " " in suspect
        if kind == "begun":
            self._begun = token
            if is_string:
                return self._is_entry(kinds) or bool(_BEGUN_KEY.fullmatch(token))
            return bool(_BEGUN_NUMBER.fullmatch(token)) or any(w.startswith(token) for w in _WORDS)
        if kind != "sign":
            if (value := _string(token) if is_string else _word(token)) is LOST:
                return False
            self._values.append(LOST if self._is_doubtful and was_cut else value)
        self._kinds, self._is_doubtful = kinds, False
        return True

    def _is_entry(self, kinds: str) -> bool:
        if len(self._levels) == 1 and not kinds.startswith("{"):
            return False
        in_dict = isinstance(self._levels[-1].items, dict)
        return kinds.startswith("s:") == in_dict and bool(_ENTRY.fullmatch(kinds))

    def _depth(self, kinds: str) -> int:
        """How many dicts and lists are open after these tokens."""
        opened, closed = (sum(map(kinds.count, signs)) for signs in ("[{", "]}"))
        return len(self._levels) - 1 + opened - closed

    def _drop_rest(self, rest: str) -> None:
        """Other output without a mark is glued on here. After a comma, nothing is lost by that."""
        self._begun = ""
        ends_a_line = self._is_json and self._kinds[-1:] in ("[", "{", "]", "}", "s")
        if self._kinds and not ends_a_line:
            self._lose_entry()
        elif _ENTRY_START.match(rest):
            self._open_gap()

    def _lose_entry(self) -> None:
        """Keep the entry's keys, but not its value, of which a part may be missing."""
        if keys := re.match(r"(?:s:)?(?:\{s:)*", self._kinds)[0]:  # type: ignore[index]
            self._kinds, self._values = f"{keys}w", [*self._values[: keys.count("s")], LOST]
            self._store_entry()
        self._kinds, self._values, self._begun, self._is_doubtful = "", [], "", False
        self._open_gap()

    def _open_gap(self) -> None:
        if len(self._levels) > 1 and isinstance(items := self._levels[-1].items, list):
            items.append(LOST)
        if self._gap_start is None:
            self._gap_start = self._last_path

    def _store_entry(self) -> None:
        values, key = iter(self._values), ""
        for part in re.findall(r"s:|s+|.", self._kinds):
            level = self._levels[-1]
            if part == "s:":
                key = "?" if (name := next(values)) is LOST else name
            elif part in "]}":
                if isinstance(self._levels.pop().items, dict) != (part == "}"):
                    self.is_finished = True
                    break
            elif part in "[{":
                items: Any = [] if part == "[" else {}
                is_keyed = isinstance(level.items, dict)
                column = level.column + 1 + (len(repr(key)) + 2 if is_keyed else 0)
                self._levels.append(_Level(items, self._put(level, key, items), column))
            else:
                texts = [next(values) for _ in part]  # pprint wraps a long string
                joined = texts[0] if len(texts) == 1 else LOST if LOST in texts else "".join(texts)
                self._put(level, key, joined)
        self._kinds, self._values = "", []
        self.is_closed = len(self._levels) == 1 and not self.is_finished
        self.is_finished |= len(self._levels) == 1

    def _put(self, level: _Level, key: str, value: Any) -> KeyPath:
        if isinstance(level.items, list):
            level.items.append(value)
            return level.path
        level.items[key] = value if level.items.get(key, value) == value else LOST
        self._last_path = (*level.path, key)
        if self._gap_start is not None:
            self._gaps.append(Gap(self._gap_start, self._last_path))
            self._gap_start = None
        return self._last_path


def leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value that is no dict, by its keys. A list with a lost item is lost as a whole."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    elif isinstance(value, list) and any(x is LOST for item in value for _, x in leaves(item)):
        yield path, LOST
    else:
        yield path, value


def _string(token: str) -> Any:
    if "\\" not in token:
        return token[1:-1]
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")  # of an escape that only JSON has
        return ast.literal_eval(token)
    return LOST


def _word(token: str) -> Any:
    if number := _NUMBER.fullmatch(token):
        return float(token) if number["fraction"] else int(token)
    return _WORDS.get(token, LOST)
