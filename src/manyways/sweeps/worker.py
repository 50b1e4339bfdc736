"""The entry point of a sweep's worker process. It reads one `WorkerRequest` as JSON from stdin and trains it."""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock, Timeout


class WorkerRequest(TypedDict):
    configs: Mapping[str, Mapping[str, Any]]  # by run directory; several must differ only in their seeds
    cores: Sequence[int]  # the CPU affinity; empty for none
    parent_lock_path: str  # a file that the parent process keeps locked


def main() -> None:
    request: WorkerRequest = json.load(sys.stdin)
    # XLA sizes its thread pools from the CPU affinity, so set it before importing JAX.
    if request["cores"] and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, request["cores"])
    _train_runs(request["configs"], request["parent_lock_path"])


def is_parent_alive(parent_lock_path: str) -> bool:
    """Every platform releases a dead process's lock, whereas on Windows `os.getppid` keeps returning its id."""
    try:
        with FileLock(parent_lock_path, blocking=False):
            return False
    except Timeout:
        return True


def _train_runs(configs: Mapping[str, Mapping[str, Any]], parent_lock_path: str) -> None:
    from manyways.builders.import_paths import use_user_import_paths
    from manyways.builders.run_spec import resolve_run_spec
    from manyways.core.errors import InputError
    from manyways.numerics.jax_config import use_jax_settings
    from manyways.pipeline.training import TrainingJob, run_training_jobs
    from manyways.storage.run_directory import RunDirectory

    def stop_if_orphaned(_metrics: object) -> None:
        """SIGTERM saves a checkpoint and leaves the run unfinished, so that the next sweep resumes it."""
        if not is_parent_alive(parent_lock_path):
            signal.raise_signal(signal.SIGTERM)

    try:
        with use_jax_settings(), use_user_import_paths():
            jobs = []
            for path, config in configs.items():
                directory = RunDirectory(Path(path))
                jobs.append(TrainingJob(resolve_run_spec(config), directory, resume=directory.contains_run))
            run_training_jobs(jobs, progress=stop_if_orphaned)
    except (InputError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "Interrupted.")


if __name__ == "__main__":
    main()
