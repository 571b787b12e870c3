"""Rewrite a script so that each command and redirection first asks the gate (gate.sh).

`A=1 rm $X > f` becomes `{ __rv_gate 3 rm $X && :; A=1 "${__rv_words[@]}" > "$(...f...)"; }`. bash
expands the words once, as it would have, and what the gate chooses runs in the script's own frame.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ...shell.tokens import (
    ASSIGNMENT,
    Redirection,
    Scanner,
    ShellError,
    Token,
    arithmetic_end,
    end_of,
)

# These change only the shell's own state. The first five also parse their words specially.
_UNGATED = """
    declare export local readonly typeset : break continue echo exit false getopts let printf read
    return shift shopt true unset
"""
_CHOSEN_WORDS = '${__rv_words[@]+"${__rv_words[@]}"}'  # bash 4.2 takes an empty array for unset
_FUNCTION_PARENTHESES = re.compile(r"[ \t]*\([ \t]*\)")
_DESCRIPTOR_NAME = re.compile(r"\{\w+\}")
_ARRAY = re.compile(r"([A-Za-z_]\w*\+?=\()(.*)\)", re.ASCII | re.DOTALL)
_STATUS_DECIDES = re.compile(r"\s*(&&|\|\|(?!\s*(true|:|exit|return)\s))|[\s;]+[^\n;]*\$\?")
_OWN_FILE = re.compile(r"\A(\$\{?[#!]?)BASH_SOURCE\b")


def rewritten(text: str, file_number: int) -> str:
    """Rewrite a script, or raise ShellError. `file_number` selects its stand-in BASH_SOURCE."""
    return _Rewriter(text, file_number).commands()


@dataclass
class _Command:
    """The parts of a simple command that have been read so far, already rewritten."""

    start: int
    end: int
    assignments: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    redirections: list[str] = field(default_factory=list)


class _Rewriter(Scanner):
    """Reads a script's tokens, and notes which spans of its text to replace."""

    def __init__(self, text: str, file_number: int) -> None:
        super().__init__(text)
        self._file_number = file_number
        self._edits: list[tuple[int, int, str]] = []
        self._command: _Command | None = None
        self._expects = "command"  # or "header" of a for loop, "subject", "pattern" or "name"
        self._header_words = 0
        self._in_condition = False
        self._may_be_endless: list[bool] = []  # for each loop whose `do` is yet to come

    def commands(self) -> str:
        while self._skip_blanks():
            start = self.position
            at_start = self._expects in ("command", "header") and not self._command
            token = self._token(may_be_compound=at_start and not self._header_words)
            if token.redirections:
                self._add(start).redirections.append(self._redirection(token.redirections[0]))
            elif token.is_word:
                self._take_word(token, start)
            else:
                self._take_operator(token.text)
        self._end_command()
        parts, position = [], 0
        for start, end, text in sorted(self._edits):
            parts += [self.text[position:start], text]
            position = end
        return "".join([*parts, self.text[position:]])

    def _add(self, start: int) -> _Command:
        self._command = self._command or _Command(start, start)
        self._command.end = self.position
        return self._command

    def _take_operator(self, operator: str) -> None:
        self._end_command()
        if self._expects == "header":
            self._expects, self._header_words = "command", 0
        elif operator in (";;", ";&", ";;&"):
            self._expects = "pattern"
        elif operator == ")":
            self._expects = "command"

    def _take_word(self, token: Token, start: int) -> None:
        word, expects = token.text, self._expects
        if expects == "command" and (self._command or not self._take_keyword(word, start)):
            self._take_command_word(word, start)
        elif expects == "name":
            self._expects = "command"
            self._take(_FUNCTION_PARENTHESES)
        elif expects == "header" and word in ("do", "{") and self._header_words == 1:
            self._expects, self._header_words = "command", 0
            self._take_keyword(word, start)
        elif (expects, word) in (("subject", "in"), ("pattern", "esac")):
            self._expects = "pattern" if word == "in" else "command"
        elif expects != "command":
            if expects == "header":
                self._header_words += 1
                self._may_be_endless[-1] |= word.startswith("((")
            self._edits.append((start, self.position, self._expanded(word)))

    def _take_keyword(self, word: str, start: int) -> bool:
        if word in ("if", "elif", "while", "until", "then", "do"):
            self._in_condition = word not in ("then", "do")
        if word in ("while", "until", "for", "select"):
            self._may_be_endless.append(word in ("while", "until"))
        if word == "do" and self._may_be_endless and self._may_be_endless.pop():
            guard = f"do __rv_round {self._file_number}_{start} || break;"
            self._edits.append((start, self.position, guard))
        elif word in ("for", "select", "case", "function"):
            self._expects = {"case": "subject", "function": "name"}.get(word, "header")
        elif word == "time":
            self._take(re.compile(r"[ \t]+-p\b"))
        elif word == "coproc":
            self._take(re.compile(r"[ \t]+\w+(?=[ \t]+[({])"))
        elif word.startswith("(("):
            self._edits.append((start, self.position, self._expanded(word, quoted=True)))
        elif re.match(r"\[\[\s", word):
            self._edits.append((start, self.position, self._with_file_tests(word)))
        elif word not in "if elif else then fi while until do done esac { } !".split():  # noqa: SIM905
            return not ASSIGNMENT.match(word) and bool(self._take(_FUNCTION_PARENTHESES))
        return True

    def _take_command_word(self, word: str, start: int) -> None:
        if _DESCRIPTOR_NAME.fullmatch(word) and self.text.startswith(("<", ">"), self.position):
            [redirection] = self._token(may_be_compound=False).redirections
            self._add(start).redirections.append(word + self._redirection(redirection))
            return
        command = self._add(start)
        is_assignment = not command.words and ASSIGNMENT.match(word)
        (command.assignments if is_assignment else command.words).append(self._expanded(word))

    def _end_command(self) -> None:
        command, self._command = self._command, None
        if not command:
            return
        words = command.words
        is_tested = self._in_condition or _STATUS_DECIDES.match(self.text, command.end)
        site = f"{self._file_number}{'t' if is_tested else ''}"
        # Keep the number of lines, so that $LINENO and bash's messages stay right.
        lines = "\\\n" * self.text.count("\\\n", command.start, command.end)
        if not words or words[0] in _UNGATED.split():
            text = " ".join([*command.assignments, *words, lines, *command.redirections])
        elif words[0] not in ("source", ".") and any("<(" in w or ">(" in w for w in words):
            # The pipe of a process substitution closes with the command that names it.
            gated = ["__rv_at_once", site, *words]
            text = " ".join([*command.assignments, *gated, lines, *command.redirections])
        else:
            chosen = " ".join([*command.assignments, _CHOSEN_WORDS, *command.redirections])
            text = f"{{ __rv_gate {site} {' '.join(words)} {lines}&& :; {chosen}; }}"
        self._edits.append((command.start, command.end, text))

    def _redirection(self, redirection: Redirection) -> str:
        operator, word = redirection.operator, redirection.word
        kind = operator.lstrip("0123456789")
        if kind in ("<<", "<<-"):
            return operator + word
        word = self._expanded(word)
        is_descriptor = kind == "<&" or (kind == ">&" and re.fullmatch(r"\d*-?", word))
        if kind == "<<<" or is_descriptor or word == "/dev/null" or word.startswith(("<(", ">(")):
            return f"{operator} {word}"
        return f"{operator} {_through_gate(word, kind)}"

    def _with_file_tests(self, condition: str) -> str:
        """Send the files in `[[ -f FILE ]]` through the gate, so that the test sees copies."""
        parts, position, is_file = [], 0, False
        for found in re.finditer(r"\s+", condition):
            word = condition[position : found.start()]
            if found.start() > position and _is_whole_word(word):
                is_plain = is_file and not re.search(r"[)&|]\Z", word)
                expanded = self._expanded(word)
                parts += [_through_gate(expanded, "<") if is_plain else expanded, found[0]]
                position, is_file = found.end(), bool(re.fullmatch(r"\(?-[defrswx]", word))
        return "".join([*parts, self._expanded(condition[position:])])

    def _read_document(self, document: Redirection) -> None:
        start = self.position
        super()._read_document(document)
        if not document.is_literal and re.search(r"\$\(|`|BASH_SOURCE", document.word):
            lines = self.text[start : self.position].split("\n")[: document.word.count("\n")]
            end = start + sum(len(line) + 1 for line in lines)
            self._edits.append((start, end, self._expanded(document.word, quoted=True)))

    def _expanded(self, text: str, quoted: bool = False) -> str:
        """Rewrite the commands inside a word's substitutions."""
        if not quoted and (array := _ARRAY.fullmatch(text)):  # its elements may hold comments
            return f"{array[1]}{' '.join(map(self._expanded, Scanner(array[2]).words()))})"
        parts, position = [], 0
        while position < len(text):
            if not quoted and text.startswith(("<(", ">("), position):
                end = Scanner(text, position + 2).end_of_parentheses()
            elif quoted and text[position] == '"':
                end = position + 1
            else:
                end = end_of(text, position, quoted)
            parts.append(self._piece(text[position:end], quoted))
            position = end
        return "".join(parts)

    def _piece(self, piece: str, quoted: bool) -> str:
        piece = _OWN_FILE.sub(rf"\g<1>__rv_source_{self._file_number}", piece)
        opening, inside = piece[:2], piece[2:-1]
        if len(piece) < 2:
            return piece
        if piece[0] == '"':
            return f'"{self._expanded(piece[1:-1], quoted=True)}"'
        if piece[0] == "`":
            commands = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", piece[1:-1])
            ending = "\n" if "#" in commands else ""
            return f"$( {rewritten(commands, self._file_number)}{ending})"
        if opening in ("${", "$[") or (opening == "$(" and arithmetic_end(piece, 1)):
            return opening + self._expanded(inside, quoted or opening != "${") + piece[-1]
        if opening in ("$(", "<(", ">("):
            return f"{opening} {rewritten(inside, self._file_number)})"
        return piece


def _through_gate(word: str, operator: str) -> str:
    """Ask the gate which file to use. An assignment expands the word as a redirection would."""
    return f"\"$(__rv_path={word}; __rv_file '{operator}')\""


def _is_whole_word(text: str) -> bool:
    """False if it ends inside a quotation or an expansion."""
    position = 0
    try:
        while position < len(text):
            position = end_of(text, position)
    except ShellError:
        return False
    return not text.endswith("\\")
