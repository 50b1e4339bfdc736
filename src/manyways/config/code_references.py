"""The syntax by which a config names user code: "module:name" or "file.py:name"."""

import os
import re
from typing import TypeGuard

# The name may also be a qualified name such as "main.<locals>.<lambda>", or a Gymnasium id such as "group/Name-v0".
_CODE_REFERENCE = re.compile(r"(?:.+\.py|[^/\\:]+):[^/\\:][^\\:]*")


def is_code_reference(value: object) -> TypeGuard[str]:
    r"""Return whether `value` names code. C:\runs\x is a path, and so is any string that names an existing file."""
    if not isinstance(value, str) or not _CODE_REFERENCE.fullmatch(value):
        return False
    return not os.path.exists(value)  # noqa: PTH110 - `Path.exists` raises if the name is too long


def strip_module(reference: object) -> str:
    """Return the name without its module or file, which changes when the code moves."""
    return str(reference).rpartition(":")[2]
