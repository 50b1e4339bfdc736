"""Atomic file writes: a reader sees the old content or the new, never a part of it."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_write_paths(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `paths`. None is replaced until the block has ended and all are on disk."""
    # Directories, because safetensors writes through its own temporary file, which a killed process leaves behind.
    temporary_paths = [path.with_name(f".{path.name}.partial") / path.name for path in paths]
    try:
        for temporary_path in temporary_paths:
            shutil.rmtree(temporary_path.parent, ignore_errors=True)
            temporary_path.parent.mkdir()
        yield temporary_paths
        for temporary_path in temporary_paths:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(PermissionError):  # some file systems have no permission bits
                temporary_path.chmod(temporary_path.parent.stat().st_mode & 0o666)
        for temporary_path, path in zip(temporary_paths, paths, strict=True):
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths:
            shutil.rmtree(temporary_path.parent, ignore_errors=True)


def write_all_atomically(contents: Mapping[Path, bytes]) -> None:
    with atomic_write_paths(list(contents)) as temporary_paths:
        for temporary_path, content in zip(temporary_paths, contents.values(), strict=True):
            temporary_path.write_bytes(content)


def write_atomically(path: Path, content: bytes) -> None:
    write_all_atomically({path: content})
