"""Parsers for the text of command-line options."""

import itertools
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress

from manyways.core.errors import InputError
from manyways.core.literals import parse_literal

# The literals that TOML rejects: Python's and JSON's containers and constants, and floats such as .5 and 5.
_LITERAL_PATTERN = re.compile(
    r"(?s:[(\[{].*)|(?i:true|false)|None|null|[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?|[+-]?(Inf|Infinity)"
)

# (low, high), or (low, high, setter) with the setter as "file.py:function".
ContextRange = tuple[float, float] | tuple[float, float, str]


def parse_assignments(texts: Sequence[str] | None) -> dict[str, object]:
    """Parse KEY=VALUE options. A value is a TOML, Python or JSON literal if it is valid as one, and else a string."""
    pairs = (_split_assignment(text, "KEY=VALUE") for text in texts or ())
    return {key: _parse_value(value) for key, value in pairs}


def parse_features(texts: Sequence[str] | None) -> list[int | str] | None:
    """Parse comma-separated feature names, indices and inclusive index ranges such as 2-5.

    A comma within parentheses, as in share(a,b), belongs to its feature.
    """
    tokens = (token.strip() for text in texts or () for token in re.split(r",(?![^(]*\))", text))
    features: list[int | str] = []
    for token in filter(None, tokens):
        if match := re.fullmatch(r"(\d{1,7})-(\d{1,7})", token):
            first, last = int(match[1]), int(match[2])
            if first > last:
                raise InputError(f"--features expects an index range as LOW-HIGH; got {token!r}.")
            features += range(first, last + 1)
        elif re.fullmatch(r"-?\d+", token):
            features.append(int(token))
        else:
            features.append(token)
    return features or None


def parse_context_grid(texts: Sequence[str] | None) -> list[dict[str, ContextRange]]:
    """Return the Cartesian product of NAME=A,B,... options.

    Each value is a number or LOW:HIGH. The list may end with @file.py:setter.
    """
    axes: dict[str, list[ContextRange]] = {}
    for text in texts or ():
        name, specification = _split_assignment(text, "NAME=LOW:HIGH")
        values, _, setter = specification.partition("@")
        try:
            bounds = [[float(bound) for bound in value.split(":", 1)] for value in values.split(",")]
        except ValueError:
            raise InputError(f"The context {name!r} must be a number or LOW:HIGH; got {values!r}.") from None
        axes[name] = [(pair[0], pair[-1], setter) if setter else (pair[0], pair[-1]) for pair in bounds]
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def parse_context_ranges(texts: Sequence[str] | None) -> dict[str, ContextRange] | None:
    """Parse NAME=LOW:HIGH options, with one range for each name."""
    grid = parse_context_grid(texts)
    if len(grid) > 1:
        raise InputError(f"Expected NAME=LOW:HIGH; got {texts}. Only `eval --context` accepts a list of values.")
    return grid[0] or None


def _split_assignment(text: str, expected_format: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator or not key.strip():
        raise InputError(f"Expected {expected_format}; got {text!r}.")
    return key.strip(), value.strip()


def _parse_value(text: str) -> object:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    # Other bare words and "a,b" stay strings, although Python would parse some of them.
    if _LITERAL_PATTERN.fullmatch(text):
        with suppress(InputError):
            return parse_literal(text)
    return text
