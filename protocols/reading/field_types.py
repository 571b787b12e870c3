"""Field types that accept what people type, and refuse what could be read two ways."""

import functools
import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)

_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1", "1.0", "wahr", "vrai", "pravda"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0", "0.0", "falsch", "faux", "nepravda"), False),
}
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}([\s'_]\d{3})+([.,]\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,119}")


@functools.lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """Normalize a key, so that `GPU Count` and `gpu-count` both become `gpu_count`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def parse_number(value: Any) -> float:
    """Read a number, also one written as `0,6`, `60%` or `40 960`."""
    if isinstance(value, str):
        text = value.strip().replace("\u2212", "-")
        if text.endswith("%") and "%" not in text[:-1]:
            return parse_number(text[:-1]) / 100
        if "," in text:
            _refuse_ambiguous(text)
        if _SPACED_THOUSANDS.fullmatch(text):
            text = re.sub(r"[\s'_]", "", text)
        if _NUMBER.fullmatch(text):
            value = float(text.replace(",", "."))
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ValueError("should be a number, such as 8 or 0.6")
    return float(value)


def parse_integer(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, str):
        if value.removeprefix("-").isdecimal() and len(value) <= 30:
            return int(value)
        _refuse_ambiguous(value.strip())
    number = parse_number(value)
    if not number.is_integer():
        raise ValueError("should be a whole number")
    return int(number)


def parse_mib(value: Any) -> float:
    """Read a size in MiB. `38.502` is refused, since its point may separate thousands."""
    if isinstance(value, str):
        _refuse_ambiguous(value.strip())
    return parse_number(value)


def _refuse_ambiguous(text: str) -> None:
    if _THOUSANDS_OR_DECIMAL.fullmatch(text):
        raise ValueError("could be thousands or a decimal; write it with no thousands separator")


def parse_flag(value: Any) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError("should be true or false")
    return flag


def guess_type(cell: str) -> bool | int | float | str:
    """Give a cell the type that it looks like, for a column whose type rlvram does not know."""
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", cell):
        return int(cell)
    if re.fullmatch(r"-?(\d*\.\d+([eE][-+]?\d+)?|\d+[eE]-\d+)", cell):
        return float(cell) if math.isfinite(float(cell)) else cell
    return cell


def _verbatim(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("should be text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("should hold no NUL and no broken Unicode")
    return text


def _line(value: Any) -> str:
    text = (value if isinstance(value, str) else _verbatim(value)).strip()
    if not text or not text.isprintable():
        raise ValueError("should be one line of printable text")
    return text


def _description(value: Any) -> str:
    """Read free text. Line breaks and no-break spaces, as spreadsheets save them, become spaces."""
    if isinstance(value, str) and value.isprintable():
        return value.strip()
    return " ".join(_verbatim(value).split())


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError("should be up to 120 letters, digits and _ . + -, not starting with . + -")
    return text


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise ValueError("should be a SHA-256 of 64 hex digits; `rlvram freeze` writes these")
    return text.lower()


def release_of(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: 0, 10 and 0 for 0.10.0.dev0."""
    match = re.match(r"v?(\d{1,9}(?:\.\d{1,9})+)", version)
    return tuple(map(int, match[1].split("."))) if match else ()


def _version(value: Any) -> str:
    if isinstance(value, float) and value in (0.1, 0.2, 0.3):
        raise ValueError(f"could be {value} or {value}0; write all three parts, as in {value}0.0")
    if not release_of(text := _line(value)):
        raise ValueError("should be a version, such as 0.9.1")
    return text.removeprefix("v")


Integer = Annotated[int, BeforeValidator(parse_integer)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(parse_integer)]
Number = Annotated[float, BeforeValidator(parse_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(parse_number)]
Mib = Annotated[float, Field(gt=0), BeforeValidator(parse_mib)]
Flag = Annotated[bool, BeforeValidator(parse_flag)]
Verbatim = Annotated[str, BeforeValidator(_verbatim)]
Line = Annotated[str, BeforeValidator(_line)]
Description = Annotated[str, BeforeValidator(_description)]
Name = Annotated[Line, AfterValidator(_name)]
Digest = Annotated[Line, AfterValidator(_digest)]
Version = Annotated[str, BeforeValidator(_version)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
