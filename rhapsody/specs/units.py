"""Sizes and durations, as users write and read them."""

import re

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(?:i?B)?|B)?", re.IGNORECASE)
_PREFIXES = "KMGT"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def parse_size(size: object) -> int:
    """Bytes. As in Slurm, K, M, G and T are powers of 1024 however they are spelled."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ValueError(f"{size!r} is not a size. Give bytes, or a text such as '4 GiB' or '512M'")
    power = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
    whole, _, fraction = match[1].partition(".")
    return -int((-int(whole + fraction) << 10 * power) // 10 ** len(fraction))  # rounded up, exactly


def parse_duration(duration: str, bare: float = 1) -> float:
    """Seconds. Colons and a dash mean what they mean to Slurm, and a number alone counts `bare` seconds."""
    text = duration.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text) * bare
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        parts = list(map(int, match[2].split(":")))
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return float(int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)))
    term = rf"({_NUMBER}) *([a-z]+) *"
    if len(text) < 80 and re.fullmatch(f"(?:{term})+", text):
        terms = re.findall(term, text)
        if all(unit in _SECONDS_IN for _, unit in terms):
            return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in terms)
    raise ValueError(f"{duration!r:.80} is not a duration. Give a text such as '90s', '5 min', '1h30m' or '01:30:00'")


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{size} B"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def count(amount: float, noun: str) -> str:
    return f"{amount:,.10g} {noun}{'' if amount == 1 else 's'}"
