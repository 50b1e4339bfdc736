"""The config values that name files: user code, other runs, and environment arguments such as a track."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from manyways.config.code_references import is_code_reference
from manyways.core.literals import LITERAL_PREFIX, decode_literals, encode_literals

FileKind = Literal["code", "run", "data"]
FileMapper = Callable[[str, FileKind], str]  # (path, kind) -> path

_CODE_KEYS = ("env", "method", "features", "others", "teacher", "setters", "context", "randomize")
_RUN_KEYS = ("others", "start_from")
_SEPARATOR = os.sep


def map_file_references(values: Mapping[str, Any], function: FileMapper) -> dict[str, Any]:
    """Return config-shaped `values` with `function` applied to each path that they may name, existing or not."""

    def map_string(key: str, text: str) -> str:
        if key == "env_args" and text.startswith(LITERAL_PREFIX):
            return str(encode_literals(map_value(key, decode_literals(text))))
        if key == "env_args":
            # A plain word is an option, even if a file has that name.
            return function(text, "data") if any(symbol in text for symbol in "./\\") else text
        if key in _CODE_KEYS and is_code_reference(text):
            location, _, name = text.rpartition(":")
            return f"{function(location, 'code')}:{name}" if location.endswith(".py") else text
        if key == "teacher" and text:
            return function(text, "data")
        return function(text, "run") if key in _RUN_KEYS and text not in ("", "random") else text

    def map_value(key: str, value: object) -> object:
        if isinstance(value, Mapping):
            return {name: map_value(key, item) for name, item in value.items()}
        if isinstance(value, list) or type(value) is tuple:
            return type(value)(map_value(key, item) for item in value)
        return map_string(key, value) if isinstance(value, str) else value

    file_keys = {"env_args", *_CODE_KEYS, *_RUN_KEYS}
    return {key: map_value(key, value) if key in file_keys else value for key, value in values.items()}


def list_file_references(values: Mapping[str, Any]) -> dict[str, FileKind]:
    """Return the kind of each path that `values` may name."""
    references: dict[str, FileKind] = {}

    def record_reference(path: str, kind: FileKind) -> str:
        references[path] = kind
        return path

    map_file_references(values, record_reference)
    return references


def is_existing_file(path: str | Path, kind: FileKind) -> bool:
    """A run may be a directory. Unlike `Path`, `os.path` returns False for a string that cannot be a path."""
    expanded_path = os.path.expanduser(path)  # noqa: PTH111
    return os.path.isfile(expanded_path) or (kind == "run" and os.path.isdir(expanded_path))  # noqa: PTH112, PTH113


def resolve_file_references(values: Mapping[str, Any], config_path: Path) -> dict[str, Any]:
    """Point each relative path in `values` to the file beside `config_path`, if there is one.

    Other paths stay relative to the working directory. Separators become "/", which every platform accepts.
    """
    directory = config_path.parent
    if directory.is_relative_to(Path.cwd()):
        directory = directory.relative_to(Path.cwd())  # a cluster takes only relative paths

    def resolve_path(path: str, kind: FileKind) -> str:
        if directory.parts and is_existing_file(directory / path, kind):
            path = str(directory / path)
        return path.replace(_SEPARATOR, "/") if is_existing_file(path, kind) else path

    return map_file_references(values, resolve_path)
