"""The guard on every write to a path that a user names: take its lock, then check what the write would replace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from manyways.core.errors import InputError
from manyways.storage.atomic import write_all_atomically
from manyways.storage.locks import hold_lock
from manyways.storage.run_directory import RunDirectory


class FileType(NamedTuple):
    """A kind of file that manyways writes, and may therefore replace."""

    description: str  # such as "a saved search"
    marker: bytes | Callable[[Path], bool]  # bytes that every such file contains, or a predicate

    def matches(self, path: Path) -> bool:
        if not path.is_file():
            return False
        return self.marker(path) if callable(self.marker) else self.marker in path.read_bytes()


def check_replaceable(path: Path, file_type: FileType, argument: str) -> None:
    """Raise InputError unless `path` is unused or has `file_type`. `argument` is the argument that gave `path`."""
    if path.exists() and not file_type.matches(path):
        raise InputError(
            f"Writing would replace {path}, which is not {file_type.description}. Pass a different {argument}."
        )
    run_directory = RunDirectory(path.parent)
    if path in run_directory.training_files and run_directory.contains_run:
        raise InputError(f"Only training writes {path}, which is part of a run. Pass a different {argument}.")


def lock_file(path: Path, *, is_reentrant: bool = True) -> AbstractContextManager[None]:
    """Return the write lock of `path`: its run's lock if it is one of a run's files, and otherwise its own."""
    path = path.resolve()
    run_directory = RunDirectory(path.parent)
    if path in run_directory.files and run_directory.contains_run:
        return run_directory.locked(is_reentrant=is_reentrant)
    return hold_lock(path.with_name(f".{path.name}.lock"), path, is_reentrant=is_reentrant, is_temporary=True)


@contextmanager
def guard_write(path: Path, file_type: FileType, argument: str) -> Iterator[None]:
    """Hold the lock of `path`, which is unused or has `file_type`, while the block writes it."""
    check_replaceable(path, file_type, argument)  # before a lock file is created beside an unrelated path
    with lock_file(path):
        check_replaceable(path, file_type, argument)
        yield


def write_files(files: Mapping[Path, tuple[bytes, FileType]], argument: str) -> None:
    """Write every file or, if one is locked, has another type or does not fit on the disk, none of them."""
    with ExitStack() as guards:
        for path, (_, file_type) in files.items():
            guards.enter_context(guard_write(path, file_type, argument))
        write_all_atomically({path.resolve(): content for path, (content, _) in files.items()})
