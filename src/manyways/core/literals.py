"""Python and JSON literals as text, and their storage in configs. TOML has no None or tuple, and JSON no infinity."""

import ast
import math
from collections.abc import Mapping
from typing import Any

from manyways.core.errors import InputError

LITERAL_PREFIX = "!literal "
_NAMED_VALUES = {"true": True, "false": False, "null": None, "inf": math.inf, "infinity": math.inf, "nan": math.nan}


class _NameReplacer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        name = node.id.lower()
        return ast.Constant(_NAMED_VALUES[name]) if name in _NAMED_VALUES else node


def parse_literal(text: str) -> Any:
    """Parse a Python or JSON literal, with true, false, null, inf and nan in any case. No code is evaluated."""
    try:
        return ast.literal_eval(_NameReplacer().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f"Expected a Python or JSON literal; got {text!r:.80}.") from None


def encode_literals(value: Any) -> Any:
    """Replace each nested value that TOML or JSON would change by "!literal TEXT". This is idempotent."""
    if isinstance(value, list):
        return [encode_literals(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: encode_literals(item) for key, item in value.items()}
    is_non_finite = isinstance(value, float) and not math.isfinite(value)
    if value is None or is_non_finite or isinstance(value, tuple | Mapping):
        text = repr(_convert_to_built_in_types(value))
        parse_literal(text)  # rejects an object that could not be read back
        return LITERAL_PREFIX + text
    return value


def decode_literals(value: Any) -> Any:
    """Invert `encode_literals`. The result shares no list or dict with `value`."""
    if isinstance(value, list):
        return [decode_literals(item) for item in value]
    if isinstance(value, Mapping):
        return {key: decode_literals(item) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(LITERAL_PREFIX):
        return parse_literal(value.removeprefix(LITERAL_PREFIX))
    return value


def _convert_to_built_in_types(value: Any) -> Any:
    """The `repr` of a subclass, such as NumPy's float64 or a NamedTuple, is not a literal."""
    if isinstance(value, Mapping):
        return {key: _convert_to_built_in_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_convert_to_built_in_types(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return float(value) if isinstance(value, float) else value
