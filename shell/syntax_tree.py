"""The structure of a script, from tree-sitter's grammar of bash.

That grammar misreads some valid words, redirections and here-documents. So it gets the script with
each of those replaced by a plain name, and decides only how the commands nest. It also
misreads `!` before a brace or another `!`, so it never sees one.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from .tokens import Redirection, Scanner, ShellError, Token

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

MAX_TOKENS = 100_000


@dataclass(eq=False)
class Command:
    """A node of the syntax tree. Its kind decides what its `words` and `parts` hold:

    simple: words.  sequence, pipeline, subshell, background, not, &&, ||: parts.
    if: condition, then, else.  while, until: condition, body.  for, select: name and values; body.
    case: subject; items.  item: patterns, then the ending; body.  function: name; body.
    """

    kind: str
    line: int
    words: list[str] = field(default_factory=list)
    parts: list["Command"] = field(default_factory=list)
    redirections: list[Redirection] = field(default_factory=list)


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


@lru_cache(maxsize=256)
def parse(text: str, first_line: int = 1) -> Command:
    scanner, tokens = Scanner(text, line=first_line), []
    try:
        for token in scanner.tokens():
            tokens.append(token)
            if len(tokens) > MAX_TOKENS:
                raise ShellError(f"has more than {MAX_TOKENS:,} words", fix="shorten it.")
    except ShellError as error:
        raise ShellError(error.cause, scanner.line, error.fix) from None
    return _Builder([*tokens, Token("\n", scanner.line, is_word=False)]).script()


class _Builder:
    """Turns tree-sitter's nodes into commands with their real words."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.outline = ["w " if token.is_word else f"{token.text} " for token in tokens]
        self.negations: Counter[int] = Counter()  # by the number of the token that follows them
        for at in range(len(tokens)):
            if self.outline[at] == "! ":
                self.outline[at], self.negations[at + 1] = "", self.negations[at] + 1
        for at in range(2, len(tokens)):
            if self.outline[at - 2 : at + 1] == ["for ", "w ", "do "]:
                self.outline[at] = "; do "  # the grammar needs the semicolon
        self.starts = [0, *accumulate(map(len, self.outline))][:-1]

    def script(self) -> Command:
        node = _parser().parse("".join(self.outline).encode()).root_node
        if not node.has_error:
            return self._sequence(node.children)
        while faulty := [child for child in node.children if child.has_error]:
            node = faulty[0]
        raise ShellError("is not valid bash", self._token(node.start_byte).line)

    def _number(self, byte: int) -> int:
        return bisect_right(self.starts, byte) - 1

    def _token(self, byte: int) -> Token:
        return self.tokens[self._number(byte)]

    def _words(self, nodes: list["Node"]) -> list[str]:
        return [self._token(node.start_byte).text for node in nodes]

    def _sequence(self, nodes: list["Node"]) -> Command:
        parts: list[Command] = []
        for node in nodes:
            if node.is_named:
                parts.append(self._chain(node))
            elif node.type == "&":
                parts[-1] = Command("background", parts[-1].line, parts=parts[-1:])
        return Command("sequence", parts[0].line if parts else 0, parts=parts)

    def _command(self, node: "Node") -> Command:
        line = self._token(node.start_byte).line
        if node.type == "command":
            if any(child.type not in ("command_name", "word") for child in node.children):
                raise ShellError("is not valid bash", line)
            tokens = [self._token(child.start_byte) for child in node.children]
            words = [token.text for token in tokens if token.text]
            redirections = [each for token in tokens for each in token.redirections]
            return Command("simple", line, words, [], redirections)
        command = self._compound(node, line)
        if command.kind != "function":
            command.redirections = self._token(node.end_byte - 1).redirections
        return command

    def _chain(self, node: "Node") -> Command:
        """Build a list of commands. Pipes bind first, then `!`, then && and || from the left."""
        line = self._token(node.start_byte).line
        links: list[tuple[str, list[Node]]] = [("", [])]
        for each in _flattened(node):
            if each.type in ("&&", "||"):
                links.append((each.type, []))
            elif each.is_named:
                links[-1][1].append(each)
        chain: list[Command] = []
        for operator, nodes in links:
            stages = list(map(self._command, nodes))
            link = Command("pipeline", line, parts=stages) if stages[1:] else stages[0]
            for _ in range(self.negations[self._number(nodes[0].start_byte)]):
                link = Command("not", line, parts=[link])
            chain = [Command(operator, line, parts=[*chain, link]) if operator else link]
        return chain[0]

    def _compound(self, node: "Node", line: int) -> Command:
        children, named = node.children, node.named_children
        match node.type:
            case "compound_statement" | "do_group" | "else_clause":
                return self._sequence(children)
            case "subshell":
                return Command("subshell", line, parts=[self._sequence(children)])
            case "if_statement":
                clauses = [each for each in named if each.type.endswith("_clause")]
                rest = self._sequence([each for each in clauses if each.type == "else_clause"])
                for clause in reversed([node, *(c for c in clauses if c.type == "elif_clause")]):
                    own = [each for each in clause.children if not each.type.endswith("_clause")]
                    at = [each.type for each in own].index("then")
                    parts = [self._sequence(own[:at]), self._sequence(own[at:]), rest]
                    rest = Command("if", parts[0].line, parts=parts)
                return rest
            case "while_statement":
                parts = [self._sequence(children[:-1]), self._command(named[-1])]
                return Command(children[0].type, line, parts=parts)
            case "for_statement":
                words = self._words(named[:-1])
                words += [] if any(each.type == "in" for each in children) else ['"$@"']
                return Command(children[0].type, line, words, [self._command(named[-1])])
            case "case_statement":
                items = [self._item(each) for each in named[1:]]
                return Command("case", line, self._words(named[:1]), items)
            case "function_definition":
                return Command("function", line, self._words(named[:1]), [self._command(named[-1])])
        raise ShellError("is not valid bash", line)

    def _item(self, node: "Node") -> Command:
        children = node.children
        at = [each.type for each in children].index(")")
        patterns = self._words([each for each in children[:at] if each.is_named])
        ending = children[-1].type if children[-1].type in (";&", ";;&") else ";;"
        line = self._token(node.start_byte).line
        return Command("item", line, [*patterns, ending], [self._sequence(children[at:])])


def _flattened(node: "Node") -> Iterator["Node"]:
    if node.type in ("list", "pipeline"):
        for child in node.children:
            yield from _flattened(child)
    else:
        yield node
