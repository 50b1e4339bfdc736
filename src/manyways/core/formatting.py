"""Formatting of numbers and file names."""

import re

_MAX_FILE_NAME_LENGTH = 200


def format_number(value: float | None, half_width: float | None = None) -> str:
    """Format `value`, with its confidence-interval `half_width` if there is one, at a precision that suits both."""
    if value is None:
        return "-"
    format_spec = _select_format_spec(max(abs(value), half_width or 0))
    if half_width is None:
        return f"{value:{format_spec}}"
    return f"{value:{format_spec}} ± {half_width:{format_spec}}"


def _select_format_spec(magnitude: float) -> str:
    if magnitude >= 1000:
        return ",.0f"
    if magnitude >= 10:
        return ".1f"
    if magnitude >= 0.1 or magnitude == 0:
        return ".2f"
    return ".2g"


def sanitize_file_name(text: str) -> str:
    """Replace path separators and special characters in `text`, and strip any leading "." or "-"."""
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-")[:_MAX_FILE_NAME_LENGTH]
