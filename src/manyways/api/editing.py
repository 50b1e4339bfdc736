"""Editing a stored family under its run directory's lock."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from manyways.api.loading import PathLike, load
from manyways.api.process_settings import use_process_settings
from manyways.core.errors import InputError
from manyways.pipeline.reporting import refresh_report
from manyways.policy.family import Family
from manyways.storage.guarded_write import lock_file


@contextmanager
def edit_run(run: PathLike) -> Iterator[Family]:
    """Lock a run directory and yield its family; on exit, save the family and refresh the report.

    Nothing is saved if the block raises. `run` may also be a standalone family file, which has no report.

    Raises:
        InputError: if another process holds the lock.
    """
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"run must be the path of a run directory or family file; got {run!r:.80}.")
    with use_process_settings():
        # This load validates `run` before a lock file is created. The second sees every write before the lock.
        family_path = load(run).path
        assert family_path is not None
        with lock_file(family_path, is_reentrant=False):
            family = load(run)
            yield family
            family.save()
            try:
                refresh_report(family)
            except InputError as error:
                warnings.warn(f"The family is saved, but its report is not: {error}", stacklevel=3)
