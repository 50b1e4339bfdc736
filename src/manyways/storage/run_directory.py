"""A run directory: the paths of its files, its write lock and its metrics log."""

import itertools
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, Self

import tomli_w

from manyways.core.errors import wrap_file_errors
from manyways.storage.atomic import write_atomically
from manyways.storage.locks import hold_lock

FAMILY_FILE_NAME = "family.safetensors"
_DEFAULT_PARENT = Path("runs")


class HasPath(Protocol):
    @property
    def path(self) -> Path | None: ...


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.family = path / FAMILY_FILE_NAME
        self.metrics = path / "metrics.jsonl"
        self.checkpoint = path / "checkpoint.safetensors"
        self.record = path / "record.safetensors"
        self.report = path / "report.html"
        self.start = path / "start.safetensors"  # the initial family of a warm start
        self.unfinished_marker = path / ".unfinished"  # exists from the start of training until the report is written
        self.training_files = (self.config, self.metrics, self.checkpoint, self.start, self.unfinished_marker)
        self.files = (*self.training_files, self.family, self.record, self.report)

    @classmethod
    def from_family(cls, family: HasPath) -> Self | None:
        """The run directory that holds the family's file, or None if the family is unsaved or a standalone file."""
        if family.path is None:
            return None
        directory = cls(family.path.parent)
        return directory if directory.family == family.path and directory.config.exists() else None

    @classmethod
    def next_available(cls, env: str, method: str) -> Self:
        """The first of runs/ENV-METHOD, runs/ENV-METHOD-2, ... that does not exist."""
        names = _iterate_numbered_names(f"{_slugify(env)}-{_slugify(method)}")
        paths = (_DEFAULT_PARENT / candidate for candidate in names)
        return cls(next(path for path in paths if not path.exists()))

    @property
    def contains_run(self) -> bool:
        return self.has_training_state or self.family.exists() or self.has_generated_config

    @property
    def has_training_state(self) -> bool:
        return any(file.exists() for file in (self.metrics, self.checkpoint, self.unfinished_marker))

    @property
    def has_generated_config(self) -> bool:
        """Whether config.toml is as a run writes it, so that rewriting it loses no comment or formatting."""
        try:
            text = self.config.read_text(encoding="utf-8")
            table = tomllib.loads(text)
        except (OSError, ValueError, RecursionError):
            return False
        return "format" in table and tomli_w.dumps(table, multiline_strings=True) == text

    @property
    def is_finished(self) -> bool:
        """Whether training, selection and the report have all ended."""
        return self.family.exists() and not self.unfinished_marker.exists()

    def mark_unfinished(self) -> None:
        self.unfinished_marker.touch()

    def mark_finished(self) -> None:
        self.unfinished_marker.unlink(missing_ok=True)

    def locked(self, *, is_reentrant: bool = False) -> AbstractContextManager[None]:
        """Return the run's exclusive write lock. See `hold_lock`."""
        return hold_lock(self.path / ".lock", self.path, is_reentrant=is_reentrant)

    def archive_file(self, file: Path, label: str) -> Path:
        """Copy `file` to an unused name that ends in `label`, and return the copy. The caller holds the lock."""
        content = file.read_bytes()
        copies = (file.with_stem(name) for name in _iterate_numbered_names(f"{file.stem}-{label}"))
        copy = next(path for path in copies if not path.exists() or (path.is_file() and path.read_bytes() == content))
        write_atomically(copy, content)
        return copy

    def append_log_row(self, row: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        if not self.metrics.exists():
            return []
        # The text after the last newline may be a partly written row.
        complete_lines = self.metrics.read_bytes().split(b"\n")[:-1]
        with wrap_file_errors(self.metrics, "a metrics log"):
            return [json.loads(line) for line in complete_lines]

    def truncate_log(self, row_count: int) -> None:
        """Keep only the first `row_count` rows. A resumed run repeats the steps after its checkpoint."""
        if self.metrics.exists():
            lines = self.metrics.read_bytes().splitlines(keepends=True)
            write_atomically(self.metrics, b"".join(lines[:row_count]))


def _iterate_numbered_names(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _slugify(name: str) -> str:
    """Drop the module of a "module:name" reference, and replace non-word characters with hyphens."""
    return re.sub(r"\W+", "-", name.rpartition(":")[2]).strip("-")
