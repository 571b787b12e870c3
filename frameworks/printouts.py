"""Follow one process's printout through a log that many processes write at once.

Ray puts a mark before each line that it forwards, and cuts a line wherever it happens to read it.
Other output lands between the lines, or inside one, whose rest then follows without a mark.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]?)?")
_MARK = re.compile(r"\((?:[^()]{0,80}?(pid=[^()]{1,60})|raylet[^()]{0,40})\)|\[rank\d+\]")
_REPEATED = re.compile(r" \[repeated \d+x across cluster\](?: \(Ray dedup[^()]*\)?)?")
_ENTRY = re.compile(r""" *(['"])[\w./-]+\1[]:,]""")  # of a dict or a list
_PROGRESS_BAR = re.compile(  # a title of the datasets library may end with its processes
    r"(?:[\w ]{1,80}\(num_proc=\d+\))?[\w :.-]{0,80}\d%\|"
    r"[^|]{0,200}\| [\w./]{1,30} \[[^][]{0,200}\]"
)
_SRUN_LABEL = re.compile(r" {0,4}\d{1,5}: ")
_LABEL_AND_TIME = re.compile(
    rf"(?:{_SRUN_LABEL.pattern})?(?:\[?(?:\d{{4}}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d[\d.,:+Z]*\]? )?"
)
_LONGEST_PREFIX, _LONGEST_LINE_BYTES = 200, 2**19
_LINES_TO_FINISH_A_HEADING, _BYTES_TO_FINISH_A_HEADING, _MOST_BEGUN_HEADINGS = 40, 2**13, 4


class Piece(NamedTuple):
    """A line of the printout, or a part of one. The log does not tell which."""

    text: str
    is_first: bool = False  # it begins with the heading
    is_repeat: bool = False  # Ray says that it held the line back, so it may be out of place


class _Printer:
    """Picks one process's text out of lines. `prefix` is what stood before its heading."""

    def __init__(self, prefix: str) -> None:
        marks = list(_MARK.finditer(prefix))
        self.process = _process(marks[-1]) if marks else ""
        outer = (prefix[: marks[0].start()] if marks else prefix)[:_LONGEST_PREFIX]
        label = _SRUN_LABEL.match(outer)
        self._label = label[0] if label else ""
        # What stood before the heading's line may stand before each line, or be other output.
        alike = re.sub(r"\d+", r"\\d+", re.escape(outer))
        self._outer = re.compile("|".join(filter(None, [alike, _LABEL_AND_TIME.pattern])))
        self._mark = f"{marks[-1][0]} " if marks else ""
        spellings = (self._mark, f"\x1b[36m{self._mark[:-1]}\x1b[0m ") if marks else ()
        ends = {each[at:] for each in spellings for at in range(1, len(each) - 1)}
        self._mark_ends = tuple(sorted(ends, key=len, reverse=True))
        self._cut_by: str | None = None  # the process whose output cut this one's line
        self._owes_space = False  # the cut fell between the mark and the space after it

    def pieces(self, raw: str) -> Iterator[Piece]:
        if self._label and (label := _SRUN_LABEL.match(raw)) and label[0] != self._label:
            return
        if outer := self._outer.match(raw):
            raw = raw[outer.end() :]
        if bar := _PROGRESS_BAR.match(raw):  # it ends no line, so what it has cut goes on after it
            raw = raw[bar.end() :]
        if raw.startswith(self._mark_ends):  # other output has cut the mark itself
            raw = self._mark + raw.removeprefix(next(filter(raw.startswith, self._mark_ends)))
        line = _COLOUR.sub("", raw)
        marks = list(_MARK.finditer(line))
        ends = [*(mark.start() for mark in marks), len(line)]
        cutters = [*map(_process, marks), None]
        head = line[: ends[0]] if cutters[0] != self.process else ""
        # Output without a mark leaves no sign of its cut, but the rest may show what it is.
        is_rest = bar or self._cut_by is not None or _ENTRY.match(head)
        if head and (not self.process or (is_rest and not self._is_other_head(head))):
            text = head.removeprefix(" ") if self._owes_space else head
            self._cut_by, self._owes_space = cutters[0], False
            yield _piece(text)
        for mark, end, cutter in zip(marks, ends[1:], cutters[1:], strict=True):
            if _process(mark) == self.process:
                text = line[mark.end() : end].removeprefix(":" if mark[0][0] == "[" else "")
                if cutter is not None or self._cut_by != self.process:
                    self._cut_by, self._owes_space = cutter, not text
                yield _piece(text.removeprefix(" "))

    def is_continued_by(self, prefix: str) -> bool:
        """Whether the text after this prefix is the rest of a line that was cut."""
        return bool(self.process) and self._cut_by is not None and not _MARK.search(prefix)

    def _is_other_head(self, head: str) -> bool:
        return "%|" in head or (head[0] == "(" and self._mark.startswith(head))  # a bar, a cut mark


def _process(mark: re.Match[str]) -> str:
    return mark[1] or mark[0]  # Ray may learn a process's name only after its first lines


def _piece(text: str) -> Piece:
    text, repeats = _REPEATED.subn("", text)
    return Piece(text, is_repeat=bool(repeats))


class Printouts:
    """Finds each printout that begins with `heading`, and gives its pieces until it is closed.

    `before` and `after` are patterns that must hold on either side of a heading that is whole.
    """

    def __init__(self, heading: str, before: str = "", after: str = "") -> None:
        self._heading = heading
        self._whole = re.compile(before + re.escape(heading) + after)
        first, begun = re.escape(heading[0]), ""
        for letter in reversed(heading[1:-1]):
            begun = f"(?:{re.escape(letter)}{begun})?"
        self._begun = re.compile(rf"(?<![^ ])(?<![^):\]\d] ){first}{begun}(?=$|\()")
        # Each of these begins with plain text, for which a search is quick.
        ending = r"(?=[\n(\x1b]|\Z| \[repeated)"
        starts = (rf" ({first}(?<=[)m:\]\d]..)", rf"\n({first}")
        self._cut_cues = [re.compile(f"{start}{begun}){ending}".encode()) for start in starts]
        self._printer: _Printer | None = None
        self._hopes: list[tuple[_Printer, str, int]] = []  # a heading so far, and the lines left
        self._lines_read = 0  # since the heading
        self.line_start = 0  # where in its block the line of the latest piece starts

    @property
    def is_following(self) -> bool:
        return bool(self._printer or self._hopes)

    @property
    def process(self) -> str:
        """Who prints the open printout, or "" if its lines have no mark."""
        return self._printer.process if self._printer else ""

    def close(self) -> None:
        self._printer = None

    def pieces(self, block: bytes, most_lines: int) -> Iterator[Piece]:
        """Read whole lines. A printout is closed `most_lines` after its heading at the latest."""
        cued = self._cued_lines(block)
        waiting, start = sorted(cued, reverse=True), 0
        while start <= len(block):
            if not self.is_following:
                while waiting and waiting[-1] < start:
                    waiting.pop()
                if not waiting:
                    return
                start = waiting.pop()
            end = len(block) if (end := block.find(b"\n", start)) < 0 else end
            if end > start:
                self.line_start = start
                raw = block[start : min(end, start + _LONGEST_LINE_BYTES)].decode(errors="ignore")
                yield from self._read_line(raw, start in cued)
                self._lines_read += 1
                if self._lines_read > most_lines:
                    self.close()
            start = end + 1

    def _cued_lines(self, block: bytes) -> set[int]:
        """Where the lines start that hold the heading, or what may be its first part."""
        lined, heading = b"\n" + block, self._heading.encode()
        places = [found.start() for found in re.finditer(re.escape(heading), lined)]
        for cue in self._cut_cues:
            cuts = list(cue.finditer(lined))
            places += [cut.start() for cut in cuts[-_MOST_BEGUN_HEADINGS:]]  # may go on later
            rest_at: dict[int, float] = {}  # the next piece that may go on after so many letters
            for cut in cuts:
                if rest_at.get(size := len(cut[1]), 0) < cut.end():
                    letter, after = (re.escape(heading[at : at + 1]) for at in (size, size + 1))
                    rest = re.compile(
                        rb"%b(?<=[ \n].)(?:%b|[\n(\x1b])" % (letter, after), re.DOTALL
                    )
                    found = rest.search(lined, cut.end())
                    rest_at[size] = found.start() if found else math.inf
                if rest_at[size] - cut.end() < _BYTES_TO_FINISH_A_HEADING:
                    places.append(cut.start())
        return {lined.rfind(b"\n", 0, place + 1) for place in places}

    def _read_line(self, raw: str, is_cued: bool) -> Iterator[Piece]:
        line = _COLOUR.sub("", raw) if is_cued else ""
        whole = self._whole.search(line)
        if whole and not (self._printer and self._printer.is_continued_by(line[: whole.start()])):
            if self._printer:
                yield from self._printer.pieces(line[: whole.start()])
            printer = _Printer(line[: whole.start()])
            yield from self._opened(printer, self._from(printer, line, whole.start()))
            return
        if self._printer:
            yield from self._printer.pieces(raw)
        hopes, self._hopes = self._hopes, []
        for printer, text, lines_left in hopes:
            yield from self._hope(printer, text, printer.pieces(raw), lines_left - 1)
        if begun := self._begun.search(_REPEATED.sub("", line)):
            printer = _Printer(line[: begun.start()])
            pieces = self._from(printer, line, begun.start())
            yield from self._hope(printer, "", pieces, _LINES_TO_FINISH_A_HEADING)

    @staticmethod
    def _from(printer: _Printer, line: str, start: int) -> Iterator[Piece]:
        """The printer's pieces in the line, from the heading on."""
        marks = list(_MARK.finditer(line, 0, start))
        return printer.pieces(f"{marks[-1][0]} {line[start:]}" if marks else line)

    def _hope(
        self, printer: _Printer, text: str, pieces: Iterator[Piece], lines_left: int
    ) -> Iterator[Piece]:
        """Go on with a heading that was cut. Pieces that do not continue it are other output."""
        for piece in pieces:
            joined = text + piece.text
            if joined.startswith(self._heading):
                yield from self._opened(printer, iter([piece._replace(text=joined), *pieces]))
                return
            if self._heading.startswith(joined):
                text = joined
        if text and lines_left:
            self._hopes = [*self._hopes, (printer, text, lines_left)][-_MOST_BEGUN_HEADINGS:]

    def _opened(self, printer: _Printer, pieces: Iterator[Piece]) -> Iterator[Piece]:
        if first := next(pieces, None):
            self._printer, self._hopes, self._lines_read = printer, [], 0
            yield first._replace(is_first=True)
            yield from pieces
