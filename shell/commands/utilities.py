"""Compute the output of small programs such as `seq` and `tr`. None means that it is unknown."""

import re
from collections.abc import Callable
from string import ascii_lowercase, ascii_uppercase

from ..expansion.arithmetic import evaluate
from ..expansion.variables import Assignment, assign
from ..expansion.words import unescaped
from ..files import text_of_file, write_file
from ..shell import Shell
from ..trial.effects import Effect
from ..trial.words import all_options, has_option
from ..unknown import LOOSE, blamed, mark_in, plain
from .declarations import options_of

SILENT_COMMANDS = frozenset([":", "true", "alias", "unalias", "disown"])
_DIRECTIVE = re.compile(r"(%[-0]?\d{0,3}(?:\.\d{1,2})?.?)", re.DOTALL)
_INTEGER = re.compile(r"-?(?:0|[1-9]\d{0,17})", re.ASCII)
_SETS = {
    "[:lower:]": ascii_lowercase,
    "a-z": ascii_lowercase,
    "[:upper:]": ascii_uppercase,
    "A-Z": ascii_uppercase,
}


def output_of(shell: Shell, words: list[str]) -> str | None:
    name, operands = plain(words[0]), words[1:]
    status, shell.state.status = shell.state.status, 0
    output, stdin = None, shell.state.stdin
    if name in _TAKE_UNKNOWN_WORDS:
        output = _TAKE_UNKNOWN_WORDS[name](shell, operands)
    elif name in _NEED_KNOWN_WORDS and not mark_in(*operands):
        output = _NEED_KNOWN_WORDS[name](shell, list(map(plain, operands)))
    elif name in _FILTERS and stdin is not None and not mark_in(stdin, *operands):
        shell.spend(len(stdin) / 100)
        output = _FILTERS[name](plain(stdin), list(map(plain, operands)))
        shell.state.stdin = None
    if output is None:
        shell.state.status = status
    return output


def _echo(shell: Shell, words: list[str]) -> str:
    flags = ""
    while words and re.fullmatch("-[neE]+", words[0]):
        flags, words = flags + words[0], words[1:]
    text = " ".join(words)
    if flags.rfind("e") > flags.rfind("E"):
        text = unescaped(text, shell.depends_on("an escape"), quotes=False)
    return text if "n" in flags else text + "\n"


def _printf(shell: Shell, words: list[str]) -> str:
    options, words = options_of(words, "v")
    form, *values = words or [""]
    parts = _DIRECTIVE.split(unescaped(plain(form), shell.depends_on("an escape")))
    takes_values = any(part != "%%" for part in parts[1::2])
    text = mark_in(form, *(value for value in values if LOOSE in value))
    causes = list(values)
    is_done = bool(text)
    while not is_done:
        for at, part in enumerate(parts):
            if at % 2 and part != "%%":
                part = _formatted(part, values.pop(0) if values else "") or ""
                part = part if part != "\0" else shell.depends_on_command(["printf", form])
            text += "%" if at % 2 and parts[at] == "%%" else part
        shell.spend(len(parts) / 20, len(text))
        is_done = not (values and takes_values)
    text = blamed(text, *causes)
    if "v" in options:
        assign(shell, Assignment(options["v"], text))
    return "" if "v" in options else text


def _formatted(directive: str, value: str) -> str:
    """Apply one printf directive. Returns "\\0" if the result is unknown."""
    text, kind = plain(value), directive[-1]
    if directive in ("%s", "%d") and mark_in(value):
        return value if kind == "s" else mark_in(value)
    if directive == "%s" or (directive == "%q" and re.fullmatch(r"[\w./=+:@-]+", text)):
        return value
    if kind == "s" and text.isascii() and not mark_in(text):
        return directive % text
    if kind in "di" and _INTEGER.fullmatch(text):
        return directive % int(text)
    return "\0"


def _cat(shell: Shell, names: list[str]) -> str | None:
    texts = [text_of_file(shell, name) for name in names] or [shell.state.stdin]
    if None in texts:
        return None
    shell.state.stdin = shell.state.stdin if names else ""
    output = "".join(map(str, texts))
    if names and mark_in(output):  # a file may be missing
        shell.state.status = mark_in(output)
    return output


def _tee(shell: Shell, names: list[str]) -> str | None:
    options, files = all_options(list(map(plain, names)))
    stdin = shell.state.stdin
    text = shell.depends_on("the input of `tee`") if stdin is None else stdin
    for name in files:
        write_file(shell, name, text, has_option(options, "-a --append"))
    return _cat(shell, [])


def _dirname(shell: Shell, words: list[str]) -> str | None:
    words = options_of(words)[1]
    if len(words) != 1:
        return None
    path = words[0].rstrip("/")
    folder = path.rpartition("/")[0].rstrip("/")
    return (folder or ("/" if words[0].startswith("/") else ".")) + "\n"


def _basename(shell: Shell, words: list[str]) -> str | None:
    options, words = options_of(words)
    if options or len(words) not in (1, 2):
        return None
    name = words[0].rstrip("/").rpartition("/")[2] or words[0][:1]
    return (name.removesuffix("".join(words[1:])) or name) + "\n"


def _realpath(shell: Shell, words: list[str]) -> str | None:
    options, words = options_of(words)
    folder = shell.state.text("PWD")
    if len(words) != 1 or options.keys() - set("fem") or (mark_in(folder) and words[0][:1] != "/"):
        return None
    path = shell.path_of(words[0])
    # A link that a program makes or moves leads elsewhere.
    changes = (each for each in shell.findings.changes if each.kind in (Effect.LINKS, Effect.MOVES))
    return (mark_in(*(each.mark for each in changes if each.names(path))) or path) + "\n"


def _expr(shell: Shell, words: list[str]) -> str | None:
    are_numbers = all(map(_INTEGER.fullmatch, words[::2]))
    if not (len(words) % 2 and are_numbers and set(words[1::2]) <= set("+-*/%")):
        return None
    value = evaluate(shell, " ".join(words))
    shell.set_truth(mark_in(value) or value != "0")
    return value + "\n"


def _seq(shell: Shell, words: list[str]) -> str | None:
    separator = "\n"
    if words and words[0].startswith("-s"):
        options, words = options_of(words, "s")
        separator = options["s"] if len(options) == 1 else ""
    if not (separator and 0 < len(words) < 4 and all(map(_INTEGER.fullmatch, words))):
        return None
    *rest, last = map(int, words)
    first, step = [*rest, 1, 1][:2]
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    if not step or len(numbers[:10_001]) > 10_000:
        return None
    shell.spend(len(numbers) / 50, len(numbers) * len(separator))
    return separator.join(map(str, numbers)) + "\n" if numbers else ""


def _tr(text: str, words: list[str]) -> str | None:
    sets = [_SETS.get(word) or unescaped(word, "[") for word in words]
    if len(sets) != 2 or not all(sets) or any(re.search(r"\[|.-.", each) for each in sets):
        return None
    old, new = sets
    if old == "-d":
        return text.translate(dict.fromkeys(map(ord, new)))
    if len(old) > 1 and old.startswith("-"):
        return None
    return text.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))


def _wc(text: str, words: list[str]) -> str | None:
    count = {"-l": text.count("\n"), "-w": len(text.split())}.get(" ".join(words))
    return None if count is None else f"{count}\n"


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _cut(text: str, words: list[str]) -> str | None:
    options, files = options_of(words, "df")
    if files or options.keys() != {"d", "f"} or not re.fullmatch(r"[1-9]\d?", options["f"]):
        return None
    rows = (line.split(options["d"] or "\t") for line in _lines(text))
    at = int(options["f"])
    return "".join("".join(row[at - 1 : at] if row[1:] else row) + "\n" for row in rows)


def _awk(text: str, words: list[str]) -> str | None:
    """Model only `awk -F, '{print NF}'`, the usual way to count the GPUs in a list."""
    if re.sub(r"\s", "", "".join(words)) != "-F,{printNF}":
        return None
    return "".join(f"{len(line.split(',')) if line else 0}\n" for line in _lines(text))


_Utility = Callable[[Shell, list[str]], str | None]
_TAKE_UNKNOWN_WORDS: dict[str, _Utility] = {
    "cat": _cat,
    "echo": _echo,
    "printf": _printf,
    "pwd": lambda shell, words: shell.state.text("PWD") + "\n",
    "tee": _tee,
}
_NEED_KNOWN_WORDS: dict[str, _Utility] = {
    "basename": _basename,
    "dirname": _dirname,
    "expr": _expr,
    "readlink": lambda shell, words: _realpath(shell, words) if words[1:] else None,
    "realpath": _realpath,
    "seq": _seq,
}
_FILTERS: dict[str, Callable[[str, list[str]], str | None]] = {
    "awk": _awk,
    "cut": _cut,
    "tr": _tr,
    "wc": _wc,
}
