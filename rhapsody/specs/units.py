"""Sizes and durations, as users write and read them."""

import re
from math import ceil

_PREFIXES = "KMGTP"
_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[-+]?\d{1,2})?"
_SIZE = rf"({_NUMBER})\s*(?:([{_PREFIXES}])i?)?(?:B|bytes?)?"
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_TERM = rf"({_NUMBER})\s*({'|'.join(_SECONDS_IN)})(?![a-z])(?:,?\s+)?"
_CLOCK = r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})"


def parse_size(size: object) -> int:
    """Bytes. As in Slurm, K, M, G, T and P are powers of 1024 however they are spelled."""
    match = re.fullmatch(_SIZE, str(size).strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{size!r:.80} is not a size. Give bytes, or a text such as '4 GiB', '1.5G' or '512M'")
    power = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
    return ceil(float(match[1]) * (1 << 10 * power))


def parse_duration(duration: str, bare: float = 1) -> float:
    """Seconds. Colons and a dash mean what they mean to Slurm, and a number alone counts `bare` seconds."""
    text = duration.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text) * bare
    if match := re.fullmatch(_CLOCK, text):
        parts = list(map(int, match[2].split(":")))
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return float(int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)))
    if re.fullmatch(f"(?:{_TERM})+", text):
        return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in re.findall(_TERM, text))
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


def parse_watts(watts: object) -> float:
    """A lower-case m is refused, since it could mean milli or mega."""
    match = re.fullmatch(rf"({_NUMBER})\s*([kKMG]?)(?i:W|watts?)?", str(watts).strip())
    if not match:
        raise ValueError(f"{watts!r:.80} is not a power. Give watts, or a text such as '750 W', '40 kW' or '1.5 MW'")
    return float(match[1]) * 10.0 ** (3 * " KMG".index(match[2].upper() or " "))


def format_watts(watts: float) -> str:
    return _with_prefix(watts, "W")


def format_joules(joules: float) -> str:
    return _with_prefix(joules, "J")


def _with_prefix(amount: float, unit: str) -> str:
    power = sum(amount >= 999.5 * 1000**step for step in range(4))
    return f"{round(amount / 1000**power, 2):.3g} {' kMGT'[power].strip()}{unit}"
