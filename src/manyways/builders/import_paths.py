"""Temporary `sys.path` entries for the user's code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_user_directories: list[str] = []  # of all the user code that this process has imported
_active_scopes: list[list[str]] = []  # the entries that each active scope has added to `sys.path`, outermost first


@contextmanager
def use_user_import_paths() -> Iterator[None]:
    """Put the directories of the user's code on `sys.path` until the outermost such block ends.

    The block must cover the use of that code as well as its import: a function may import a sibling module when it is
    called, and environment worker processes inherit `sys.path`.
    """
    _active_scopes.append([])
    try:
        _extend_sys_path()
        yield
    finally:
        for directory in _active_scopes.pop():
            with suppress(ValueError):  # the user's code may have removed it
                sys.path.remove(directory)


def add_user_import_path(directory: str) -> None:
    """Make `directory` importable in the active `use_user_import_paths` block, and in later ones."""
    if directory not in _user_directories:
        _user_directories.append(directory)
    _extend_sys_path()


def _extend_sys_path() -> None:
    missing_directories = [directory for directory in _user_directories if directory not in sys.path]
    _active_scopes[0].extend(missing_directories)
    sys.path.extend(missing_directories)
