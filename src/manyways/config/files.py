"""Reading config files."""

import re
import tomllib
from pathlib import Path
from typing import Any

from manyways.core.errors import InputError
from manyways.storage.migrations import migrate_config
from manyways.storage.run_directory import RunDirectory

MAX_FILE_BYTES = 4 * 2**20


def read_toml(path: Path) -> dict[str, Any]:
    """Read a config or sweep file, migrated to the current format."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB for a config.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, which TOML requires.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_describe_invalid_line(text, error)}") from error
    return migrate_config(table, path)


def _describe_invalid_line(text: str, error: Exception) -> str:
    """Quote the line that `error` names. `repr` makes a no-break space visible."""
    match = re.search(r"\(at line (\d+),", str(error))
    if match is None:
        return ""
    line = text.split("\n")[int(match[1]) - 1]
    hint = " Write a Windows path in single quotes, or with forward slashes." if "\\" in line else ""
    return f" The line is {line!r:.120}.{hint}"


def read_run_config(run_directory: RunDirectory) -> dict[str, Any]:
    if not run_directory.config.exists():
        raise InputError(f"{run_directory.path} holds no run to resume: it has no {run_directory.config.name}.")
    return read_toml(run_directory.config)
