"""Notices when training or another command replaces a run's family file."""

import sys
import time
from pathlib import Path

from manyways.core.errors import InputError
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory
from manyways.storage.serialization import read_checksum

POLL_INTERVAL_SECONDS = 1.0


class RunFollower:
    """Reads without the run's lock, which is safe because every write is atomic."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._checksum: str | None = None

    @property
    def is_training(self) -> bool:
        return RunDirectory(self._file.parent).unfinished_marker.exists()

    def load_if_changed(self) -> Family | None:
        """Return the stored family, unless the file is missing or is as it was in the previous call."""
        checksum = read_checksum(self._file, "family")
        if checksum in (None, self._checksum):
            return None
        self._checksum = checksum
        return Family.load(self._file)


def wait_for_first_checkpoint(directory: RunDirectory) -> None:
    """Return once `directory` has a family, or at once if no process is training in it."""
    has_printed = False
    while directory.unfinished_marker.exists() and not directory.family.exists() and _is_locked(directory):
        if not has_printed:
            print(f"Waiting for the first checkpoint of {directory.path}.", file=sys.stderr)
            has_printed = True
        time.sleep(POLL_INTERVAL_SECONDS)


def _is_locked(directory: RunDirectory) -> bool:
    try:
        with directory.locked():
            return False
    except InputError:
        return True
