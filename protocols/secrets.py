"""Recognise secrets, and hide them in what rlvram prints or stores. Standard library only.

A secret is recognised by its name (HF_TOKEN=...), by its shape (hf_...), or because this process
has already seen the same value as a secret. A span is the start and end of a secret in a text.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import starmap
from typing import Any

HIDDEN = "***"
PLACEHOLDER_PREFIX = "rlvram-secret-"  # see kept_secrets.py
# Keys whose lists are the words of one command.
_WORD_LISTS = ("command", "script", "overrides", "script_overrides", "verl_overrides", "wrapper")

# Names are compared in lower case, with `_` between their words.
_HINT = re.compile(r"(?i)token|key|secret|pass|pwd|cred|auth|cookie|webhook|(?:pat|api|sig|sk)\b")
_SECRET_NAME = re.compile(
    r"(?:secret|passw(?:or)?d|passphrase|credential|(?:api|access|private)_?key)s?(?:_|$)"
    r"|(?:token|authorization|cookie|webhook(?:_url)?|_pwd)(?:_?\d+)?$"
)
_DOUBTFUL_NAME = re.compile(r"(?:^|_)(?:key|auth|pass|pat)(?:_?\d+)?$")
_DOUBTFUL_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|KEY)_")  # such as HF_TOKEN_WRITE
_MAY_BE_A_NAME = re.compile(r"(?:^|_)(?:(?:token|key)s?(?:_|$)|(?:api|pwd|sig|sk)$)")
_SURE_TOKEN = re.compile(r"(?:^|(?:access|api|auth|bearer|hf|hub)_?)token(?:_?\d+)?$")
_HARMLESS_NAME = re.compile(
    r"_(?:file|path|dir|folder|name|env|var|mode|type|len|length|stdin)$"
    r"|(?:^|_)(?:pad|eos|bos|eot|unk|sep|cls|mask|stop|start|end|special|think|per|max|min|num|dp"
    r"|first|last|next|image|video|audio|prompt|response|answer|messages|tools|thinking|fn|model"
    r"|source|teacher|metric|full|sort|cache)_(?:token|key)$"
)
# A switch, a reference to a value that is kept elsewhere, a tokenizer's token, or hidden already.
_HARMLESS_VALUE = re.compile(
    rf"(?i:true|false|none|null|yes|no|on|off|empty)$|\d{{0,5}}$|\$[{{(]"
    r"|\$(?:\w{1,11}|\w*_\w*|[A-Za-z]+\d*)$"
    rf"|<\S*>$|\*+$|\?+$|[\[{{(]+$|{PLACEHOLDER_PREFIX}"
)
_NUMBER = re.compile(r"-?\d[\d_]{0,11}(?:\.\d*)?(?:e[-+]?\d+)?")
_SNAKE_CASE = r"[a-z]+(?:_[a-z]+)+"
_COLUMN = re.compile(r"[A-Z]?[a-z]{2,}(?:[A-Z][a-z]{2,}|[_.][A-Za-z]+)+")  # problemStatement, a.b_c
# A list, a mapping or an interpolation, with others inside it.
_GROUP = re.compile(
    r"(?:\$?\{|[\[(])(?:[^][{}()\n]|[\[{(](?:[^][{}()\n]|\{[^{}\n]*\})*[]})]){0,4096}[]})]"
)
_ELEMENT = re.compile(
    r"""(?P<reference>\$[{(][^}),]*?(?:[,})]|:[-=])) | (?P<key>(?:\\?['"])?[\w.-]+(?:\\?['"])?:)
      | \\"(.*?)\\" | '"'"'(.*?)'"'"' | "([^"]*)" | '([^']*)' | ((?:\\,|[^][\s{}(),'"\\])+)""",
    re.VERBOSE,
)
_DEFAULT = re.compile(r"""\$\{oc\.env:(\w+), ?['"]?([^\s'"}]+)""")
_SHAPES = re.compile(
    r"""(?<![\w-])( hf_[A-Za-z0-9]{16,}(?!\w) | (?:glpat|xox[abp])-[\w-]{16,}
                  | sk-(?=[\w-]*[A-Za-z0-9]{12})[\w-]{16,}
                  | (?:gh[pousr]|github_pat|wandb_v1)_\w{16,} | A[KS]IA[A-Z0-9]{16}\b
                  | AIza[\w-]{30,} | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,} )
      | ://[^\s/:@'"]*:([^\s/'"]+)@ | ://([\w-]{20,})@
      | hooks\.slack\.com/services/([\w/]+)
      | \b(?:Bearer|(?i:authorization)\W{1,5}(?i:basic|token))\ ([\w.~+/=-]{8,})
      | \ (?:-u|--user)[ =]['"]?[\w.@-]+:([^\s'"]+)
      | \b(?:sshpass\ -p|aws\ configure\ set\ \S*(?:key|key_id|token))\ ['"]?([^\s'"]+)""",
    re.VERBOSE,
)
_LOGIN = re.compile(
    r"\b(?:wandb|swanlab|huggingface-cli|auth|modelscope|docker|podman|registry) login\b([^\n;|&]*)"
    r"|\becho ([^\n;|&]{1,500})\|(?=[^\n;|&]{1,60} login\b)"
)
_NAMED = re.compile(
    r"""(?P<quote>['"]\+{0,2})?(?<![\w.-])(?P<name>[\w.-]+)(?:\\?['"]\]?)?"""
    r"(?P<sign> ?:?= ?(?!=)|:-|: ?| +(?!-))"
)
_QUOTED = re.compile(r"""\\"(.*?)\\"|'"'"'(.*?)'"'"'|"((?:[^"\\\n]|\\.)*)"|'([^'\n]*)'""")
_BARE = re.compile(r"""(?:Bearer |Basic )?['"]?([^\s'"\\,;&|)\]}]{1,4096})""")
_REST_OF_WORD = re.compile(r"""([^\s'"]{1,4096})(?<!\\)""")
_ASSIGNMENT = re.compile(r"""\+{0,2}([\w.-]+)=(['"]?)(.*)\2""", re.DOTALL)

# In a command with one of these words, a secret may stand without a name, as in `wandb login KEY`.
_SIGNS_OF_A_LOGIN = frozenset(("login", "sshpass", "configure", "-u", "--user"))
_QUOTES = ("'", '"', '\\"')
# The texts of a large plan differ mostly in their digits, and no rule but `wandb_v1` tells digits
# apart. So a text is first searched with 1 for each digit, which a cache can usually answer.
_DIGITS_TO_1 = str.maketrans("0123456789", "1" * 10)
_NOT_TEXT = frozenset((int, float, bool, type(None)))  # only their name can make these a secret
_CACHED = 4096  # a large plan repeats a few texts many times

_Span = tuple[int, int]
_known: set[str] = set()


def hidden(text: str) -> str:
    """The text, with each secret replaced by `***`."""
    return _replaced(text, list(_spans(text)), _stars)


def hidden_words(words: Iterable[str]) -> list[str]:
    """Hide the secrets in a command's words. A value may hold spaces, or be the next word."""
    words = list(words)
    line = "\0".join(words)
    if _has_no_secret(line.translate(_DIGITS_TO_1)) and not _holds_known_secret(line):
        return words
    return _hidden_words(words)


@lru_cache(maxsize=256)
def _has_no_secret(line: str) -> bool:
    words = line.split("\0")
    return _hidden_words(words) == words


def _holds_known_secret(text: str) -> bool:
    _remember_own_process()
    return any(map(text.__contains__, tuple(_known)))  # a copy, as another thread may add one


def _hidden_words(words: list[str]) -> list[str]:
    if _SIGNS_OF_A_LOGIN.isdisjoint(words):
        return list(starmap(_hidden_word, _with_previous(words)))
    return replaced_words(words, _stars)


def hidden_data(data: Any, name: str = "") -> Any:
    """Hide the secrets in a JSON value. `name` is the key that holds it."""
    if isinstance(data, str):
        return _hidden_text(name, data)
    if isinstance(data, dict):
        if _kind_of_name(name) == "secret":  # under `secrets:`, every value is one
            return {key: hidden_data(value, name) for key, value in data.items()}
        shown = dict(data)
        for key, value in data.items():
            if isinstance(value, str):
                shown[key] = _hidden_text(str(key), value)
            elif type(value) not in _NOT_TEXT or _kind_of_name(str(key)):
                shown[key] = hidden_data(value, str(key))
        return shown
    if not isinstance(data, (list, tuple)):
        return HIDDEN if _kind_of_name(name) and is_secret(name, str(data)) else data
    if name in _WORD_LISTS and set(map(type, data)) == {str}:
        return hidden_words(data)
    return [hidden_data(item, name) for item in data]


@lru_cache(maxsize=_CACHED, typed=True)
def _hidden_text(name: str, text: str) -> str:
    if text.startswith('{"'):  # in JSON, digits tell keys and escapes apart
        return _hidden_value(name, text)
    alike = text.translate(_DIGITS_TO_1)
    is_clean = _hidden_value(name, alike) == alike and not _holds_known_secret(text)
    return text if is_clean else _hidden_value(name, text)


def may_be_equal(one: Any, other: Any) -> bool:
    """Whether two values were equal before a secret was hidden in one of them, or in both."""
    if not (isinstance(one, str) and isinstance(other, str)):
        return bool(one == other)
    return any(
        re.fullmatch(".+".join(map(re.escape, pattern.split(HIDDEN))), text, re.DOTALL)
        for pattern, text in ((one, other), (other, one))
    )


def remember(*sources: Any) -> None:
    """Find the secrets in texts, commands or variables, and from now on hide them anywhere."""
    for source in sources:
        remember_values(secrets_in(source))


def remember_values(values: Iterable[str]) -> None:
    for value in set(filter(_stands_out, values)) - _known:
        # Also remember it as it looks when JSON, Python, shlex or bash's `set -x` quotes it.
        _known.update((value, json.dumps(value)[1:-1], repr(value)[1:-1]))
        _known.update(value.replace("'", quote) for quote in ("'\"'\"'", r"'\''"))
        _hidden_word.cache_clear()
        _hidden_value.cache_clear()
        _hidden_text.cache_clear()


def known_secrets() -> list[str]:
    """The secrets seen so far. The longest come first, since one may contain another."""
    _remember_own_process()
    return sorted(_known, key=len, reverse=True)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, option or key of this name holds a secret."""
    return bool(_spans_of_value(name, value))


def replaced_words(words: Iterable[str], stand_in: Callable[[str], str]) -> list[str]:
    """The words, with `stand_in(secret)` in place of each secret."""
    return [_replaced(word, spans, stand_in) for word, spans in _spans_of_words(list(words))]


def _spans_of_words(words: Sequence[str]) -> Iterator[tuple[str, list[_Span]]]:
    line = "" if _SIGNS_OF_A_LOGIN.isdisjoint(words) else f" {shlex.join(words)}"
    in_line = [line[start:end] for start, end in _spans(line)]
    for before, word in _with_previous(words):
        ends = [(len(word) - len(value), len(word)) for value in in_line if word.endswith(value)]
        yield word, [*_spans_of_word(before, word), *ends]


def _with_previous(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    return zip(["", *words], words)  # noqa: B905 - Python 3.9 has no `strict`


def _spans_of_word(before: str, word: str) -> list[_Span]:
    is_operand = re.fullmatch(r"--[\w.-]+", before) and not word.startswith("-")
    if is_operand and (spans := _spans_of_value(before, word)):
        return spans
    given = _ASSIGNMENT.fullmatch(word)
    is_code = re.fullmatch(r"-[a-z]{0,3}c", before)  # as after `bash -c`
    if given and not is_code and (spans := _spans_of_value(given[1], given[3], given.start(3))):
        return spans
    return list(_spans(word))


def _spans_of_value(name: str, value: str, offset: int = 0) -> list[_Span]:
    """Find the secrets in a named value. A list, mapping or interpolation is judged by parts."""
    if not _kind_of_name(name):
        return []
    parts = [(value, (0, len(value)))]
    if _GROUP.fullmatch(value):
        elements = _ELEMENT.finditer(value)
        parts = [_last_group(element) for element in elements if not element.lastgroup]
    return [(offset + a, offset + b) for part, (a, b) in parts if _is_secret_part(name, part)]


def _is_secret_part(name: str, value: str) -> bool:
    kind = _kind_of_name(name)
    is_path = value.startswith(("~/", "./")) or (value.startswith("/") and os.path.lexists(value))
    if is_path or _HARMLESS_VALUE.match(value):  # the name of a file with a secret is no secret
        return False
    if kind == "secret" or _looks_random(value):
        return True
    if kind == "setting" or _NUMBER.fullmatch(value):
        return False
    if kind == "token":  # such as good_token=Yes
        return len(value) >= 8 and (name.isupper() or not re.fullmatch(_SNAKE_CASE, value))
    if name.lower().endswith("key") and _COLUMN.fullmatch(value):
        return False
    if kind == "variable":
        return not re.fullmatch(rf"{_SNAKE_CASE}|[a-z]{{0,8}}", value)
    is_name = re.fullmatch(r"[a-z_-]+(?:\d{1,2}[a-z_-]*)?", value) or re.search("[./@ ]", value)
    return len(value) >= 8 and not is_name


def _inner_name(outer: str, key: object) -> str:
    """The name by which to judge a mapping's value. Under `secrets:`, every value is one."""
    return outer if _kind_of_name(outer) == "secret" else str(key)


@lru_cache(maxsize=_CACHED)
def _hidden_word(before: str, word: str) -> str:
    return _replaced(word, _spans_of_word(before, word), _stars)


def _stars(_: str) -> str:
    return HIDDEN


@lru_cache(maxsize=_CACHED, typed=True)
def _hidden_value(name: str, text: str) -> str:
    """Hide the secrets in a named text. If the text is JSON, it stays valid JSON."""
    if spans := _spans_of_value(name, text):
        return _replaced(text, spans, _stars)
    if text.startswith('{"'):
        with suppress(ValueError, RecursionError):
            data = json.loads(text)
            cleaned = hidden_data(data)
            return text if cleaned == data else json.dumps(cleaned)
    return hidden(text)


def _replaced(text: str, spans: list[_Span], stand_in: Callable[[str], str]) -> str:
    """Replace these parts of the text, and every known secret."""
    _remember_own_process()
    for value in filter(text.__contains__, tuple(_known)):  # a copy, as a thread may add one
        spans += [found.span() for found in re.finditer(re.escape(value), text)]
    merged: list[list[int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(end, merged[-1][1])
        else:
            merged.append([start, end])
    for start, end in reversed(merged):
        text = text[:start] + stand_in(text[start:end]) + text[end:]
    return text


def _spans(text: str) -> Iterator[_Span]:
    """Where the text holds a secret that its name or its shape gives away."""
    for shape in _SHAPES.finditer(text):
        if not _HARMLESS_VALUE.match(_last_group(shape)[0]):
            yield _last_group(shape)[1]
    for login in _LOGIN.finditer(text) if " login" in text else ():
        start, end = _last_group(login)[1]
        for word in re.compile(r"""(-[pk] )?['"]?([^\s'"]+)""").finditer(text, start, end):
            is_key = _stands_out(word[2]) and re.fullmatch(r"\w[\w-]+", word[2])
            if (word[1] or is_key) and not _HARMLESS_VALUE.match(word[2]):
                yield word.span(2)
    for default in _DEFAULT.finditer(text):
        yield from _spans_of_value(default[1], default[2], default.start(2))
    done = 0
    for named in _NAMED.finditer(text) if _HINT.search(text) else ():
        if named.end() > done and _kind_of_name(named["name"]) and (spans := _spans_after(named)):
            done = spans[-1][1]
            yield from spans


def _spans_after(named: re.Match[str]) -> list[_Span]:
    """Find the secrets in the value that follows a name, such as `HF_TOKEN=` or `--key `."""
    name, sign, text = named["name"], named["sign"], named.string
    is_required = sign == ":" and text.startswith("?", named.end())  # ${HF_TOKEN:?message}
    if is_required or not (sign.strip() or name.startswith("--")):
        return []
    quoted = _GROUP.match(text, named.end()) or _QUOTED.match(text, named.end())
    is_in_quotes = named["quote"] and sign == "=" and named.end("name") == named.start("sign")
    found = quoted or (_REST_OF_WORD if is_in_quotes else _BARE).match(text, named.end())
    if not found or (sign == "= " and not quoted):  # an empty variable before a command
        return []
    value, (start, _) = _last_group(found)
    may_be_prose = sign == ": " and not named["quote"] and not text.startswith(_QUOTES, named.end())
    spans = _spans_of_value(name, value, start)
    return [(a, b) for a, b in spans if _stands_out(text[a:b]) or not may_be_prose]


def _last_group(found: re.Match[str]) -> tuple[str, _Span]:
    return found[found.lastindex or 0], found.span(found.lastindex or 0)


def secrets_in(source: Any, name: str = "") -> Iterator[str]:
    """The values that `remember` would find."""
    if isinstance(source, str):
        spans = [*_spans_of_value(name, source), *_spans(source)]
        yield from (source[start:end] for start, end in spans)
    elif isinstance(source, Mapping):
        for key, value in source.items():
            yield from secrets_in(value, _inner_name(name, key))
    elif isinstance(source, Sequence):
        for item in source:
            yield from secrets_in(item, name)
        if all(isinstance(word, str) for word in source):
            for word, spans in _spans_of_words(source):
                yield from (word[start:end] for start, end in spans)


@lru_cache(maxsize=_CACHED)
def _kind_of_name(name: str) -> str:
    """Judge a name: "secret" (api_key), or "" if nothing in it suggests one.

    For the other kinds the value decides. From most to least suspect, they are "token" (my_token),
    "variable" (MY_KEY), "doubtful" (my_key) and "setting" (pad_token).
    """
    last = name.rpartition(".")[2].strip("-")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", last).lower()
    if not _HINT.search(words):
        return ""
    if _HARMLESS_NAME.search(words):
        return "setting"
    if found := _SECRET_NAME.search(words):
        may_be_model_token = found[0].startswith("token") and not _SURE_TOKEN.search(words)
        return "token" if may_be_model_token else "secret"
    if _DOUBTFUL_NAME.search(words):
        return "variable" if last.isupper() else "doubtful"
    if _DOUBTFUL_VARIABLE.search(last):
        return "doubtful"
    return "setting" if _MAY_BE_A_NAME.search(words) else ""


def _looks_random(value: str) -> bool:
    """Whether a long stretch of it is unlike the name of a column, a model or a setting."""
    if value.startswith("/") or _NUMBER.fullmatch(value):
        return False
    for stretch in re.findall(r"[A-Za-z0-9]{12,}", value):
        syllables = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", stretch)
        is_unpronounceable = re.search(r"(?i:[b-df-hj-np-tv-xz]{7})|[a-z]{24}|^[\da-f]+$", stretch)
        has_many_numbers = len(re.findall(r"\d+", stretch)) >= 3
        if is_unpronounceable or has_many_numbers or len(stretch) < 2.6 * len(syllables):
            return True
    return False


def _stands_out(value: str) -> bool:
    """Whether the value can be hidden wherever it occurs, without hiding a word or a number."""
    is_word_or_figure = re.fullmatch(r"[A-Z]?[a-z]{0,13}[.:!]?|[\d.]{0,13}", value)
    return len(value) >= 8 and not is_word_or_figure and not _HARMLESS_VALUE.match(value)


@lru_cache(maxsize=1)
def _remember_own_process() -> None:
    remember(os.environ)
