"""Numbers as people type and read them."""

import re
from fractions import Fraction

_GROUPED = re.compile(r"\d{1,3}([,_ ])\d{3}(\1\d{3})*", re.ASCII)
_THOUSANDS = re.compile(r"(\d+(?:\.\d+)?) ?k", re.ASCII)
_LONGEST_NUMBER = 40


def parse_integer(value: object) -> int:
    """Reads 4096, "4096", "4,096" and "4k". As with context lengths everywhere, k is 1,024."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    text = " ".join(value.split()).lower() if isinstance(value, str) else ""
    if len(text) <= _LONGEST_NUMBER:
        if re.fullmatch(r"[+-]?\d+", text, re.ASCII):
            return int(text)
        if _GROUPED.fullmatch(text):
            return int(re.sub(r"\D", "", text))
        if (match := _THOUSANDS.fullmatch(text)) and (count := Fraction(match[1]) * 1024).denominator == 1:
            return int(count)
    raise ValueError(f"{value!r} is not a whole number.")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"


def format_parameters(count: int) -> str:
    return f"{count / 1e6:.0f}M" if count < 0.9995e9 else f"{count / 1e9:.{1 if count < 9.95e9 else 0}f}B"


def format_speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:.{1 if tokens_per_second < 9.95 else 0}f} tokens/s"
