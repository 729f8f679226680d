"""Parse and format durations, sizes, counts and metrics."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_BYTES = {"m": 2**20, "g": 2**30, "t": 2**40}


def parse_duration(text: str) -> float:
    """Seconds, from text such as ``90s``, ``45m`` or ``1h30m``."""
    part = _NUMBER + "(d|h|min|m|s)"
    compact = text.lower().replace(" ", "")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, compact))
    if not re.fullmatch(f"(?:{part})+", compact) or seconds <= 0:
        raise ValueError("write a duration with its unit, such as 90s, 45m or 1h30m")
    return seconds


def parse_size(text: str) -> int:
    """Bytes, from text such as ``6GB``. A GB is 2**30 bytes, as in the memory that a laptop is sold with."""
    found = re.fullmatch(_NUMBER + "([mgt])i?b?", text.lower().replace(" ", ""))
    if not found or float(found[1]) <= 0:
        raise ValueError("write a size with its unit, such as 6GB or 800MB")
    return round(float(found[1]) * _BYTES[found[2]])


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"


def counted(number: int, noun: str) -> str:
    """Such as "1 step" or "2,000 steps"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def is_share(metric: str) -> bool:
    """True for a metric such as accuracy, which is at most 1 and where higher is better. False for a loss."""
    return not metric.endswith(("loss", "error"))


def in_percent(metric: str) -> bool:
    """Whether to show a metric as a percentage. Correlations are shown as plain numbers."""
    return is_share(metric) and not metric.startswith(("spearman", "pearson"))


def format_metric(name: str, value: float) -> str:
    return f"{value:.2%}" if in_percent(name) else f"{value:.4f}"
