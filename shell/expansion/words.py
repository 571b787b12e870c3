"""Expand a written word to text, to a pattern, or to any number of arguments."""

import re
from functools import lru_cache, partial
from itertools import pairwise

from ..files import file_mark
from ..shell import Shell
from ..tokens import ASSIGNMENT, Scanner, arithmetic_end, end_of, pieces
from ..unknown import (
    LOOSE,
    MARK,
    blamed,
    mark_in,
    plain,
    shown,
    skipped,
    skipped_mark,
    words_to_allow,
)
from .arithmetic import evaluate
from .parameters import Chunk, Kind, Parameter, as_pattern, joined
from .variables import Assignment

_RANGE = re.compile(r"(-?\d{1,18}|[a-zA-Z])\.\.(-?\d{1,18}|[a-zA-Z])(?:\.\.-?(\d{1,18}))?")
_KEYED_ELEMENT = re.compile(r"\[(.*?)\]=(.*)", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|[0-7]{1,3}|.)", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv\\", "\a\b\x1b\f\n\r\t\v\\", strict=True))


def unescaped(text: str, mark: str, quotes: bool = True) -> str:
    """Decode escapes such as \\n. An unsupported escape becomes `mark`."""
    known = _ESCAPES | ({"'": "'", '"': '"'} if quotes else {})
    return _ESCAPE.sub(lambda found: known.get(found[1], mark), text)


def chunks(shell: Shell, word: str, quoted: bool = False) -> list[Chunk]:
    found: list[Chunk] = []
    if not quoted and re.match(r"~(/|\Z)", word):
        found.append(Chunk(shell.state.text("HOME", shell.depends_on("$HOME")), Kind.QUOTED))
        word = word[1:]
    shell.spend(len(pieces(word, quoted)) / 5)
    for piece in pieces(word, quoted):
        found += _expanded(shell, piece, quoted)
    shell.spend(len(found) / 20, sum(len(chunk.text) for chunk in found))
    return found


def _expanded(shell: Shell, piece: str, quoted: bool) -> list[Chunk]:
    kind = Kind.QUOTED if quoted else Kind.EXPANDED
    if len(piece) == 1 or piece[0] not in "\\'\"`$":
        return [Chunk(piece, Kind.QUOTED if quoted else Kind.WRITTEN)]
    if piece[0] == "\\":
        escaped = piece if quoted and piece[1] not in '$`"\\' else piece[1:]
        return [] if piece[1] == "\n" else [Chunk(escaped, Kind.QUOTED)]
    if piece[0] == "'":
        return [Chunk(piece[1:-1], Kind.QUOTED)]
    if piece[0] == '"':
        return chunks(shell, piece[1:-1], True) if piece[2:] else [Chunk("", Kind.QUOTED)]
    if piece[1] == "'" and piece[0] == "$":
        return [Chunk(unescaped(piece[2:-1], shell.depends_on("an escape")), Kind.QUOTED)]
    if piece[0] == "`":
        text = shell.capture(re.sub(r"\\([$`\\])", r"\1", piece[1:-1])).rstrip("\n")
    elif piece[1] == "[":
        text = arithmetic(shell, piece[2:-1])
    elif arithmetic_end(piece, 1):
        text = arithmetic(shell, piece[3:-2])
    elif piece[1] == "(":
        text = shell.capture(piece[2:-1]).rstrip("\n")
    else:
        source = piece[2:-1] if piece[1] == "{" else piece[1:]
        found = Parameter(shell, partial(chunks, shell), quoted).chunks(source)
        shell.spend(0, sum(len(chunk.text) for chunk in found))
        return found
    return [Chunk(text, kind)]


def arithmetic(shell: Shell, expression: str) -> str:
    return evaluate(shell, joined(chunks(shell, expression, quoted=True)))


def text_of(shell: Shell, word: str) -> str:
    """Expand a word without splitting it, as on the right side of an assignment."""
    return joined(chunks(shell, word))


def pattern_of(shell: Shell, word: str) -> str:
    return as_pattern(chunks(shell, word))


def document_of(shell: Shell, body: str) -> str:
    """Expand a here-document: like text in double quotes, but quotes stay as they are."""
    found, position = [], 0
    while position < len(body):
        if quote := re.compile(r'\\?"').match(body, position):
            found.append(quote[0])
            position = quote.end()
        else:
            start, position = position, end_of(body, position, quoted=True)
            found.append(joined(_expanded(shell, body[start:position], quoted=True)))
    return "".join(found)


def assignment_of(shell: Shell, word: str) -> Assignment:
    found = ASSIGNMENT.fullmatch(word)
    assert found
    name, index, plus, value = found.groups()
    index = None if index is None else text_of(shell, index)
    if not (value.startswith("(") and value.endswith(")")):
        return Assignment(name, text_of(shell, _with_homes(value)), index, bool(plus))
    elements: list[tuple[str | None, str]] = []
    for each in Scanner(value[1:-1]).words():
        if keyed := _KEYED_ELEMENT.fullmatch(each):
            elements.append((text_of(shell, keyed[1]), text_of(shell, keyed[2])))
        else:
            elements += [(None, field) for field in fields(shell, each)]
    return Assignment(name, elements, index, bool(plus))


def _with_homes(value: str) -> str:
    """In an assignment, a tilde is also expanded at the start and after each colon."""
    parts = [":", *pieces(value), ":"]
    return "".join(
        '"$HOME"' if part == "~" and parts[at - 1] == ":" and parts[at + 1] in "/:" else part
        for at, part in enumerate(parts)
    )[1:-1]


def fields(shell: Shell, word: str) -> list[str]:
    """Expand a word to the arguments that it becomes."""
    if word.startswith(("<(", ">(")):
        output = shell.capture(word[2:-1])
        mark = shell.depends_on_command([word], "the process substitution")
        if mark_in(output):
            return [blamed(mark, output)]
        # A mark holds only the start of the text, so the number tells two on one line apart.
        name = f"{mark}{len(shell.pipes)}"
        shell.pipes[name] = output
        return [name]
    if "~" in word and (found := ASSIGNMENT.fullmatch(word)):
        word = word[: found.start(4)] + _with_homes(found[4])
    words = _braces(shell, pieces(word)) if "{" in word else [word]
    return [field for each in words for field in _split(shell, chunks(shell, each))]


def _braces(shell: Shell, parts: tuple[str, ...]) -> list[str]:
    opened: list[list[int]] = []  # for each open brace: its place, then those of its commas
    groups = []
    for at, part in enumerate(parts):
        if part == "{":
            opened.append([at])
        elif opened and part in (",", "}"):
            opened[-1].append(at)
            if part == "}":
                groups.append(opened.pop())
    for cuts in sorted(groups):
        options = [parts[start + 1 : end] for start, end in pairwise(cuts)]
        if len(options) == 1:
            options = [(each,) for each in _sequence(shell, "".join(options[0]))]
        if options:
            shell.spend(len(options) * (1 + len(parts) / 20))
            before, after = parts[: cuts[0]], parts[cuts[-1] + 1 :]
            return [word for each in options for word in _braces(shell, before + each + after)]
    return ["".join(parts)]


def _sequence(shell: Shell, text: str) -> list[str]:
    found = _RANGE.fullmatch(text)
    if not found or found[1].isalpha() != found[2].isalpha():
        return []
    ends = found.group(1, 2)
    first, last = map(ord if ends[0].isalpha() else int, ends)
    direction = 1 if first <= last else -1
    numbers = range(first, last + direction, direction * (int(found[3] or 1) or 1))
    shell.spend(len(numbers))
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    return [chr(each) if ends[0].isalpha() else f"{each:0{width}}" for each in numbers]


@lru_cache(maxsize=16)
def split_pattern(separators: str) -> re.Pattern[str]:
    """Build the pattern that splits at IFS. Its groups capture a separator that is not blank."""
    blanks = re.escape("".join(each for each in separators if each in " \t\n"))
    others = re.escape("".join(each for each in separators if each not in " \t\n"))
    blank, other = (f"[{each}]" if each else "(?!)" for each in (blanks, others))
    return re.compile(f"(?:{blank})+({other})?(?:{blank})*|({other})(?:{blank})*")


def _split(shell: Shell, parts: list[Chunk]) -> list[str]:
    separators = shell.state.text("IFS", " \t\n")
    words, word, is_present, is_glob = [], "", False, False
    for text, kind in [*parts, Chunk("", Kind.BREAK)]:
        runs: list[str | None] = [text]
        if kind is Kind.BREAK:
            runs = ["", None, None, ""]
        elif kind is Kind.EXPANDED and mark_in(separators):
            runs = [mark_in(separators) + LOOSE]
        elif kind is Kind.EXPANDED:
            runs = split_pattern(separators).split(MARK.sub(rf"\g<0>{LOOSE}", text))
        for at in range(0, len(runs), 3):
            if at:
                if is_present or runs[at - 1] or runs[at - 2]:
                    words.append(_globbed(shell, word) if is_glob else word)
                word, is_present, is_glob = "", False, False
            run = runs[at] or ""
            word += run
            is_present |= kind is Kind.QUOTED or bool(plain(run))
            is_glob |= kind is not Kind.QUOTED and ("*" in run or "?" in run)
    return words


def _globbed(shell: Shell, word: str) -> str:
    """Expand a glob pattern to a mark. A word like KEY=* matches no file, so it stays."""
    if re.match(r"[^*?/]*[*/]?=", word) or "f" in shell.state.options:
        return word
    mark = shell.depends_on(f"the files `{shown(word)[-200:]}`")
    if cause := skipped_mark(word, file_mark(shell, word)):
        mark = skipped(mark, words_to_allow(cause))
    shell.findings.patterns[mark] = shell.findings.spelled(word)
    return mark + LOOSE
