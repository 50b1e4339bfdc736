"""Schedules a sweep's unfinished runs on a backend: local processes or a Ray cluster."""

import functools
import itertools
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from manyways.config.files import read_run_config
from manyways.config.schema import Config
from manyways.core.config_base import flatten_keys
from manyways.core.errors import InputError
from manyways.storage.run_directory import RunDirectory
from manyways.sweeps.local import Backend, RunConfigs, open_local_backend
from manyways.sweeps.ray_backend import connect_to_ray


@dataclass(frozen=True)
class SweepExecutor:
    workers: int | None = None  # concurrent jobs; None uses the backend's default
    ray_address: str | None = None
    show_progress: bool = True
    file_patterns: Sequence[str] = ()  # additional files to upload to a cluster
    gpus_per_job: float = 0

    def train_groups(self, groups: Sequence[RunConfigs], together: bool = False) -> dict[Path, str]:
        """Train every unfinished run, and return the error message of each run that failed.

        The runs of a group differ only in their seeds. With `together`, each group trains in one process.
        """
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be at least 1; got {self.workers}.")
        jobs = _list_pending_jobs(groups, together)
        if not jobs:
            return {}
        # The backend closes first: disconnecting from Ray is what unblocks the threads after an interrupt.
        with ExitStack() as pool_cleanup, self._open_backend(jobs) as backend:
            pool = ThreadPoolExecutor(self.workers or backend.max_concurrent_jobs)
            pool_cleanup.callback(pool.shutdown, cancel_futures=True)
            errors = pool.map(functools.partial(self._run_job, backend), jobs)
            return {path: error for job, error in zip(jobs, errors, strict=True) if error for path in job}

    def _open_backend(self, jobs: Sequence[RunConfigs]) -> AbstractContextManager[Backend]:
        if self.ray_address:
            return connect_to_ray(self.ray_address, jobs, self.file_patterns, self.gpus_per_job)
        return open_local_backend(self.workers, len(jobs))

    def _run_job(self, backend: Backend, job: RunConfigs) -> str | None:
        error = backend.run_job(job)
        if self.show_progress:
            status = "failed" if error else "done"
            print("\n".join(f"{status}: {path}" for path in job), file=sys.stderr)
        return error


def _list_pending_jobs(groups: Sequence[RunConfigs], together: bool) -> list[RunConfigs]:
    pending_groups = [
        {path: config for path, config in group.items() if not _is_finished(path, config)} for group in groups
    ]
    if together:
        return [group for group in pending_groups if group]
    # Interleave the groups, so that an interrupted sweep has results for each of them.
    runs_by_seed = itertools.zip_longest(*(group.items() for group in pending_groups))
    return [dict([run]) for runs in runs_by_seed for run in runs if run]


def _is_finished(path: Path, config: Config) -> bool:
    directory = RunDirectory(path)
    if not directory.contains_run:
        return False
    stored_config = Config.parse(read_run_config(directory))
    # The recorded paths depend on the machine that trained the run.
    stored_values, values = (flatten_keys(run.as_dict() | {"input_files": {}}) for run in (stored_config, config))
    for key in values | stored_values:
        if stored_values.get(key) != values.get(key):
            raise InputError(
                f"{path} contains a run with different settings: its {key} is {stored_values.get(key)!r}, and the "
                f"sweep's is {values.get(key)!r}. Move it, or give the sweep another --out."
            )
    for name, stored_file in stored_config.input_files.items():
        if stored_file.sha256 != config.input_files.get(name, stored_file).sha256:
            warnings.warn(f"{name} has changed since runs of this sweep were trained with it.", stacklevel=2)
    return directory.is_finished
