"""The labels and number formats that every part of a report shares."""

from string import ascii_uppercase

from manyways.core.formatting import format_number
from manyways.policy.family import Member

_MIN_INTEGER_MAGNITUDE = 999.5  # three significant digits would need an exponent from here on


def get_member_letter(index: int) -> str:
    """Return A to Z for indices 0 to 25, then AA, AB and so on. A number would be confused with names like m1."""
    quotient, remainder = divmod(index, len(ascii_uppercase))
    return (get_member_letter(quotient - 1) if quotient else "") + ascii_uppercase[remainder]


def format_feature(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= _MIN_INTEGER_MAGNITUDE else f"{value:.3g}"


def format_results(results: Member) -> str:
    parts = [f"return {format_number(results.mean_return, results.margin)}"]
    if results.quality is not None:
        parts.insert(0, f"quality {format_number(results.quality, results.quality_margin)}")
    if results.success_rate is not None:
        parts.append(f"success {results.success_rate:.0%}")
    return f"{', '.join(parts)} on {results.episodes:,} episodes"
