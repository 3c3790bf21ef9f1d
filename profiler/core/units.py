"""Numbers as people type them, and bytes as people read them.

The parsers raise ValueError, which pydantic and the command line both turn into a message.
"""

import re
from collections.abc import Sequence
from decimal import Decimal

KIB = 2**10
MIB = 2**20
GIB = 2**30
GB = 10**9

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_NUMBER = r"[+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][+-]?\d{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*(\S*)")
_DIGIT_GROUPS = re.compile(r"\d{1,3}(?:[,_]\d{3})+")
_TWO_GROUPS = re.compile(r"(?<![^,])(?=([1-9]\d{0,2},\d{3})(?![^,]))")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _split_quantity(value: object, expected: str) -> tuple[Decimal, str]:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        text = str(value).strip()
        if _DIGIT_GROUPS.fullmatch(text) and not text.startswith("0"):
            text = re.sub("[,_]", "", text)
        if match := _QUANTITY.fullmatch(text):
            return Decimal(match[1]), match[2]
    raise _unexpected(value, expected)


def _unexpected(value: object, expected: str) -> ValueError:
    kinds: dict[type, str] = {list: "a list", tuple: "a list", dict: "a mapping"}
    shown = kinds.get(type(value)) or repr(value)[:60]
    return ValueError(f"expected {expected}, got {shown}")


def _letter_multiplier(suffix: str) -> int | None:
    """vLLM's rule: a small letter is a power of 1000 and a capital a power of 1024."""
    if not suffix:
        return 1
    power = _POWERS.get(suffix.lower())
    return None if power is None else int((1000 if suffix.islower() else 1024) ** power)


def parse_count(value: object) -> int:
    """Read `4096`, `4,096`, `32k` (32,000) or `32K` (32,768), as `vllm serve` does."""
    if type(value) is int:
        return value
    expected = "a whole number such as 4096 or 32K"
    number, suffix = _split_quantity(value, expected)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
        raise ValueError(f"{value} may mean {value.replace('.', '')}; write it with no separator")
    multiplier = _letter_multiplier(suffix)
    if multiplier is None or number * multiplier != int(number * multiplier):
        raise _unexpected(value, expected)
    return int(number * multiplier)


def split_number_in(groups: Sequence[str]) -> str | None:
    """A number whose thousands separator would be taken for the comma between a list's items.

    `groups` is the list, split at its spaces: `16,384` and `32,768`, or just `128,256,512`.
    """
    with_commas = [each for each in groups if "," in each]
    if len(groups) > 1 and with_commas and all(map(_DIGIT_GROUPS.fullmatch, with_commas)):
        return with_commas[0]
    for pair in (found for each in with_commas for found in _TWO_GROUPS.finditer(each)):
        number = int(pair[1].replace(",", ""))
        is_round = number % 512 == 0 and number // (number & -number) <= 5  # 1, 3 or 5 times 2^n
        if is_round or pair[1][-3] == "0":
            return pair[1]
    return None


def advice_on_split_number(number: str) -> str:
    return (
        f"{number} looks like one number, but a comma separates items here. "
        f"Write {number.replace(',', '')}, or put a space after each comma."
    )


def parse_bytes(value: object) -> int:
    """Read `1GiB` (2^30), `1GB` (10^9), or vLLM's `1G` (2^30) and `1g` (10^9)."""
    expected = "a size such as 512MiB or 2GB"
    number, suffix = _split_quantity(value, expected)
    if unit := re.fullmatch(r"([kmgt])(i?)b?", suffix.lower()) if len(suffix) > 1 else None:
        return int(number * (1024 if unit[2] else 1000) ** _POWERS[unit[1]])
    multiplier = 1 if suffix in ("b", "B") else _letter_multiplier(suffix)
    if multiplier is None or number * multiplier != int(number * multiplier):
        raise _unexpected(value, expected)
    return int(number * multiplier)


def parse_fraction(value: object) -> float:
    """Read `0.9` or `90%`."""
    expected = "a fraction such as 0.9 or 90%"
    number, suffix = _split_quantity(value, expected)
    if suffix not in ("", "%"):
        raise _unexpected(value, expected)
    return float(number / 100 if suffix else number)


def parse_seconds(value: object) -> float:
    """Read `90`, `90s`, `10m` or `1.5h`."""
    expected = "a duration such as 90s, 10m or 1h"
    number, suffix = _split_quantity(value, expected)
    unit_seconds = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}.get(suffix.lower())
    if unit_seconds is None:
        raise _unexpected(value, expected)
    return float(number * unit_seconds)


def parse_bool(value: object) -> bool:
    """Read `true`, `yes` or `on`, and their opposites, in any case."""
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise _unexpected(value, "true or false")
    return truth


def format_bytes(size: float) -> str:
    """Show a size in the largest binary unit that keeps it at 1 or more."""
    if abs(size) >= GIB:
        return f"{size / GIB:,.2f} GiB"
    if abs(size) >= MIB:
        return f"{size / MIB:,.1f} MiB"
    if abs(size) >= KIB:
        return f"{size / KIB:,.1f} KiB"
    return f"{size:,.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
