"""Represent the parts of a word that only running the script would tell.

A *mark* is a run of special characters that stands for unknown text, and holds the reason why it
is unknown. Being text, it follows a value through every variable, array and quotation. Where
marks compete, that of a command which a trial skips wins, since the user must be told of it.
"""

import re
from collections.abc import Sequence

UNKNOWN = "\0"  # starts a mark; no real argument can hold this character
LOOSE = "\ufdd0"  # the word may be absent, be several words, or stand elsewhere in its list
UNSET = "\ufdd1"  # stands for no text: an unset variable was read here
# A mark's reason is encoded as private-use characters, so a search for "=" or " " misses it.
_PRIVATE = 0xF0000
MARK = re.compile("\0[\U000f0000-\U000f00ff]*")
_SKIPPED_MARK = re.compile("\0\U000f0000[\U000f0000-\U000f00ff]*")
UNSET_MARK = re.compile("\ufdd1[\U000f0000-\U000f00ff]*")
OVERRIDE = re.compile(r"[+~]*([A-Za-z_][\w./@-]*)=", re.ASCII)

Truth = bool | str  # a mark, if it is unknown


def _encoded(text: str) -> str:
    return "".join(chr(_PRIVATE + byte) for byte in text.encode(errors="replace"))


def _decoded(mark: str) -> str:
    return bytes(ord(each) - _PRIVATE for each in mark[1:]).decode(errors="replace")


def unknown(reason: str) -> str:
    """Make a mark. `reason` completes a sentence about the value, as in "depends on $N"."""
    return UNKNOWN + _encoded(reason)


def skipped(mark: str, allow: str) -> str:
    """Extend a mark to say that a trial skips its command, unless --allow has these words."""
    return unknown(f"\0{allow}\0") + mark[1:]


def skipped_mark(*texts: str) -> str:
    """The first mark of a skipped command in the texts. Empty if there is none."""
    return next((found[0] for found in map(_SKIPPED_MARK.search, texts) if found), "")


def skipped_marks(text: str) -> list[str]:
    return _SKIPPED_MARK.findall(text)


def words_to_allow(mark: str) -> str:
    return _decoded(mark).split("\0")[1]


def blamed(text: str, *causes: str) -> str:
    """Give the text's unknown parts the mark of a skipped command, if one of `causes` has one."""
    if UNKNOWN in text and (mark := skipped_mark(*causes)):
        return MARK.sub(lambda found: skipped_mark(found[0]) or mark, text)
    return text


def unknown_source(word: str) -> str:
    """Say why a word is unknown, in a clause such as "depends on $N, which is not set"."""
    reasons = [_decoded(mark).rpartition("\0")[2] for mark in dict.fromkeys(MARK.findall(word))]
    return ", and ".join(filter(None, reasons[:3])) or "depends on a command or a branch"


def unset_mark(name: str) -> str:
    return UNSET + _encoded(name)


def unset_names(text: str) -> list[str]:
    return [_decoded(mark) for mark in UNSET_MARK.findall(text)]


def not_given(name: str) -> str:
    if name.isdigit():
        return unknown(f"depends on the script's argument ${name}, which is not given")
    return unknown(f"depends on ${name}, which is not set (export {name}=VALUE first)")


def plain(text: str) -> str:
    """Drop the marks of unset variables, which bash expands to nothing."""
    return UNSET_MARK.sub("", text) if UNSET in text else text


def shown(word: str) -> str:
    """Format a word for a message, with a question mark for each unknown part."""
    return MARK.sub("?", plain(word)).replace(LOOSE, "")


NOT_UTF8 = unknown("has a byte that is not UTF-8 (save the script as UTF-8)")
_IN_ANY_ORDER = unknown("depends on the order of a list that only running would tell")


def mark_in(*texts: str) -> str:
    """Find a mark in the texts: a skipped command's, or else the first. "" if all are known."""
    for text in texts:
        if found := MARK.search(text):
            return skipped_mark(*texts) or found[0]
    return _IN_ANY_ORDER if any(LOOSE in text for text in texts) else ""


def is_filled(text: str) -> Truth:
    if LOOSE not in text and MARK.sub("", plain(text)):
        return True
    return mark_in(text) or False


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, str) else not truth


def either(*truths: Truth) -> Truth:
    return True in truths or mark_in(*map(str, truths)) or False


def settled(word: str) -> str:
    """Finish a word for other modules. A value that rests on an unset variable becomes unknown."""
    if LOOSE in word and UNKNOWN not in word and re.search(r"\s", word):
        word += _IN_ANY_ORDER
    key = _key_part(word)
    names = unset_names(word)
    if names and re.fullmatch(r"""['"]?-?\d*['"]?""", plain(word[len(key) :])):
        return key + not_given(names[0])
    return plain(word).replace(LOOSE, "")


def _key_part(word: str) -> str:
    found = OVERRIDE.match(word)
    return found[0] if found else ""


def merge_text(first: str, second: str, mark: str) -> str:
    """Merge a value of two paths. Lists of overrides keep the keys on which they agree."""
    if first == second or plain(first) == plain(second):
        return first
    left, right = plain(first).split(), plain(second).split()
    if all(map(OVERRIDE.match, left + right)):
        merged = " ".join(merge_lists(left, right, mark))
        if mark_in(merged):
            before, after = (
                " " if first[end].isspace() or second[end].isspace() else ""
                for end in (slice(1), slice(-1, None))
            )
            return before + merged + after
    earlier = first if MARK.fullmatch(first.rstrip(LOOSE)) else ""  # keeps a loop's state stable
    return _loose_like(mark_in(earlier, mark, first, second), first, second)


def _loose_like(word: str, *others: str) -> str:
    return word + LOOSE if any(LOOSE in other for other in others) else word


def merge_lists(first: Sequence[str], second: Sequence[str], mark: str) -> list[str]:
    """Merge the arguments of two paths. Of several KEY=VALUE with one key, the last counts."""
    shortest = min(len(first), len(second))
    start = next((i for i in range(shortest) if first[i] != second[i]), shortest)
    rest = shortest - start
    end = next((i for i in range(rest) if first[~i] != second[~i]), rest)
    head, tail = list(first[:start]), list(first[len(first) - end :])
    left, right = first[start : len(first) - end], second[start : len(second) - end]
    if list(map(_key_part, left)) == list(map(_key_part, right)):
        for pair in zip(left, right, strict=True):
            differing = _loose_like(_key_part(pair[0]) + mark_in(mark, *pair), *pair)
            head.append(pair[0] if pair[0] == pair[1] else differing)
        return head + tail
    before, of_left, of_right = (
        {_key_part(word).lstrip("+~"): word for word in words} for words in (head, left, right)
    )
    middle = []
    for key, word in (of_left | of_right).items():
        one, other = (side.get(key, before.get(key)) for side in (of_left, of_right))
        if not key:
            word = mark_in(mark, *(each for each in (*left, *right) if not _key_part(each)))
        elif one != other:
            word = _key_part(word) + mark_in(mark, one or "", other or "")
        earlier = before.get(key, "")
        is_unknown_already = LOOSE in earlier and UNKNOWN in earlier and UNKNOWN in word
        if not is_unknown_already or (skipped_mark(word) and not skipped_mark(earlier)):
            middle.append(word.replace(LOOSE, "") + LOOSE)
    return head + middle + tail
