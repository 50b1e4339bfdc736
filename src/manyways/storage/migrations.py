"""The registry of format migrations. Files are migrated in memory when they are read.

To change a format, append a function to the list of its kind of file, and store runs of the previous format in
tests/stored.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from manyways.core.errors import InputError
from manyways.storage import format_1, format_1_keys
from manyways.storage.contents import FileContents
from manyways.storage.headers import FileKind

Migration = Callable[[FileContents], FileContents]

# The function at index i converts format i + 1 to format i + 2.
MIGRATIONS: dict[FileKind, list[Migration]] = {
    "family": [format_1.migrate_family],
    "checkpoint": [format_1.migrate_checkpoint],
    "record": [format_1.migrate_record],
    "search": [format_1.migrate_search],
    "config": [],
}


def get_current_format(kind: FileKind) -> int:
    return len(MIGRATIONS[kind]) + 1


def check_format(kind: FileKind, version: object, path: Path) -> None:
    """Raise InputError unless this release reads format `version`."""
    current = get_current_format(kind)
    if type(version) is not int or version < 1:
        raise InputError(f"{path} has format {version!r:.40}; expected a positive integer, at most {current}.")
    if version > current:
        raise InputError(f"{path} has format {version}, and this release reads up to {current}. Upgrade manyways.")


def migrate(kind: FileKind, version: int, contents: FileContents, path: Path) -> FileContents:
    """Convert the contents of the file at `path` from format `version` to the current one."""
    check_format(kind, version, path)
    for migration in MIGRATIONS[kind][version - 1 :]:
        contents = migration(contents)
    return contents


def migrate_config(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert a config to the current format. One without a `format` key is taken to be current."""
    if "format" not in table:
        return table
    contents = migrate("config", table["format"], FileContents(table), path)
    migrated = contents.header | {"format": get_current_format("config")}
    if isinstance(env := migrated.get("env"), str):
        migrated["env"] = format_1_keys.ENV_IMPORT_PATHS.get(env, env)
    return migrated
