"""Evaluate `test`, [ ] and [[ ]] to True, False, or a mark if the result is unknown."""

import re
from collections.abc import Callable
from itertools import pairwise

from ..expansion.arithmetic import BINARY, integer
from ..expansion.parameters import Kind
from ..expansion.patterns import matches, with_ranges
from ..expansion.variables import Assignment, assign, element
from ..expansion.words import chunks, pattern_of, text_of
from ..files import file_mark, test_file
from ..shell import Shell
from ..tokens import ShellError, pieces
from ..unknown import LOOSE, Truth, blamed, either, is_filled, mark_in, negated, plain

_NUMERIC = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_COMPARISONS = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}
_FILE_TESTS = ("-e", "-f", "-d", "-s")
_Lazy = Callable[[], Truth]


def test(shell: Shell, words: list[str]) -> Truth:
    shell.note_tested(*words)
    if mark := mark_in(*(word for word in words if LOOSE in word)):
        files = (
            test_file(shell, sign, name) for sign, name in pairwise(words) if sign in _FILE_TESTS
        )
        return blamed(mark, *words, *map(str, files))
    return _Condition(shell, words, is_double=False).truth()


def double_brackets(shell: Shell, text: str) -> Truth:
    words: list[str] = []
    word, depth = "", 0  # the depth counts open parentheses within a pattern
    for piece in (*pieces(text), " "):
        shell.spend(0.1, len(word))
        follows = words[-1] if words else ""
        opens = piece == "(" and follows in ("=~", "==", "=", "!=")
        if opens or depth or (piece == "|" and follows == "=~"):
            word += piece
            depth += 1 if opens else -1 if piece == ")" else 0
        elif piece in ("&", "|") and follows == piece:
            words[-1] += piece
        elif piece.isspace() or piece in ("\\\n", "(", ")", "&", "|"):
            words += filter(None, (word, piece.strip("\\ \t\n")))
            word = ""
        else:
            word += piece
    return _Condition(shell, words, is_double=True).truth()


class _Condition:
    """Parses one condition. In [[ ]], a word is expanded only if bash would reach it."""

    def __init__(self, shell: Shell, words: list[str], is_double: bool) -> None:
        self.shell, self.is_double = shell, is_double
        self.words = words[::-1] if is_double else [plain(word) for word in reversed(words)]

    def truth(self) -> Truth:
        if not self.words:
            return False
        try:
            lazy = self._any()
        except IndexError:
            lazy = None
        if lazy and not self.words:
            return lazy()
        if self.is_double:
            raise ShellError("is not valid bash")
        return False  # as for `[ $UNSET = 1 ]`: bash complains, and goes on

    def _take(self, word: str) -> bool:
        return self.words[-1:] == [word] and bool(self.words.pop())

    def _any(self) -> _Lazy:
        parts = [self._all()]
        while self._take("||" if self.is_double else "-o"):
            parts.append(self._all())
        return lambda: _first_true(parts)

    def _all(self) -> _Lazy:
        parts = [self._one()]
        while self._take("&&" if self.is_double else "-a"):
            parts.append(self._one())
        return lambda: negated(_first_true([_negation(part) for part in parts]))

    def _one(self) -> _Lazy:
        first = self.words.pop()
        is_negated_comparison = (
            first == "!" and len(self.words) > 2 and self.words[-2] in _COMPARISONS
        )
        if self.words[1:] and self.words[-1] in _COMPARISONS and not is_negated_comparison:
            sign, second = self.words.pop(), self.words.pop()
            return lambda: self._compare(self._text(first), sign, second)
        if first == "!" and self.words:
            return _negation(self._one())
        if first == "(" and self.words:
            inner = self._any()
            if not self._take(")"):
                raise IndexError
            return inner
        if re.fullmatch("-[a-zA-Z]", first) and self.words:
            operand = self.words.pop()
            return lambda: self._unary(first, self._text(operand))
        return lambda: is_filled(self._text(first))

    def _text(self, word: str) -> str:
        text = text_of(self.shell, word) if self.is_double else word
        self.shell.note_tested(text)
        return plain(text)

    def _unary(self, sign: str, text: str) -> Truth:
        shell = self.shell
        if sign in ("-n", "-z"):
            return is_filled(text) if sign == "-n" else negated(is_filled(text))
        if sign == "-v" and text.isidentifier():
            value = element(shell, text)
            return value is not None and (LOOSE not in value or mark_in(value))
        return test_file(shell, sign, text)

    def _compare(self, left: str, sign: str, word: str) -> Truth:
        shell = self.shell
        if sign == "=~":
            return self._search(left, word)
        if sign in ("=", "==", "!="):
            if self.is_double:
                is_same = matches(shell, left, pattern_of(shell, word))
            else:
                is_same = mark_in(left, word) or left == word
            return negated(is_same) if sign == "!=" else is_same
        right = self._text(word)
        if sign not in _NUMERIC:  # the order of texts depends on the locale
            files = (file_mark(shell, name) for name in (left, right) if sign[0] == "-")
            return mark_in(
                left, right, shell.depends_on_command([left, sign, right], "the test"), *files
            )
        if self.is_double:
            one, other = integer(shell, left), integer(shell, right)
        elif all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", each, re.ASCII) for each in (left, right)):
            one, other = int(left), int(right)
        else:
            return mark_in(left, right) or False
        if isinstance(one, str) or isinstance(other, str):
            return mark_in(str(one), str(other))
        return bool(BINARY[_NUMERIC[sign]](one, other))

    def _search(self, text: str, word: str) -> Truth:
        parts = chunks(self.shell, word)
        pattern = "".join(
            re.escape(plain(each)) if kind is Kind.QUOTED else plain(each) for each, kind in parts
        )
        pattern = with_ranges(pattern)
        mark, found = mark_in(text, pattern), None
        if not mark and _is_plain_regex(pattern, text):
            found = re.search(pattern, text)
        else:
            mark = mark or self.shell.depends_on_command([pattern], "the pattern")
        groups = [each or "" for each in (found[0], *found.groups())] if found else []
        if found and "|" in pattern and found[0] != text:  # bash takes the longest alternative
            groups = [self.shell.depends_on_command([pattern], "the pattern")] * len(groups)
        values = [mark + LOOSE] if mark else groups
        assign(self.shell, Assignment("BASH_REMATCH", [(None, value) for value in values]))
        return mark or bool(found)


def _is_plain_regex(pattern: str, text: str) -> bool:
    """Whether Python's `re` reads the pattern as bash does, and cannot backtrack for long."""
    repeats = len(re.findall(r"[*+{]", pattern))
    ways = (len(text) + 1) ** (min(repeats, 20) + 1) * 2 ** min(sum(map(pattern.count, "?|")), 30)
    is_unsupported = re.search(
        r"\)[*+{]|\(\?|[*+?}][*+?{]|\\[\w<>]|\[[^\]]*[\\\[]|&&|--|~~|\|\|", pattern
    )
    if len(pattern) > 200 or ways > 10**7 or is_unsupported or "\n" in text:
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _negation(part: _Lazy) -> _Lazy:
    return lambda: negated(part())


def _first_true(parts: list[_Lazy]) -> Truth:
    truth: Truth = False
    for part in parts:
        if (truth := either(truth, part())) is True:
            break
    return truth
