"""The Ray backend, for a cluster with no shared file system.

A job uploads its files and streams each checkpoint back, so it resumes on another node if its node is lost.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from manyways.adapters.remote_env_server import write_user_files
from manyways.core.errors import InputError
from manyways.storage.run_directory import RunDirectory
from manyways.sweeps.file_transfer import (
    FileContents,
    read_run_files,
    read_user_files,
    write_run_files,
)
from manyways.sweeps.local import Backend, RunConfigs, TrainingProcess
from manyways.sweeps.ray_connection import open_ray_connection

_MAX_CONCURRENT_JOBS = 256
_MAX_ATTEMPTS = 3  # consecutive attempts that lose their worker before a new checkpoint
_CHECKPOINT_POLL_SECONDS = 1.0
_REMOTE_RUNS_DIRECTORY = ".manyways-runs"


@contextmanager
def connect_to_ray(
    address: str, jobs: Sequence[RunConfigs], file_patterns: Sequence[str], gpus_per_job: float
) -> Iterator[Backend]:
    """Connect, and upload the user files that `jobs` need."""
    user_files = read_user_files((config for job in jobs for config in job.values()), file_patterns)
    with open_ray_connection(address) as ray:
        remote_function = ray.remote(num_cpus=1, num_gpus=gpus_per_job, max_retries=0)(_train_on_node)
        user_files_ref = ray.put(user_files)
        worker_loss_errors = (
            ray.exceptions.WorkerCrashedError,
            ray.exceptions.NodeDiedError,
            ray.exceptions.LocalRayletDiedError,
            ray.exceptions.ObjectLostError,
            ray.exceptions.OutOfMemoryError,
            ChildProcessError,
        )

        def run_job(job: RunConfigs) -> str | None:
            directories = [RunDirectory(path) for path in job]
            configs = [config.as_dict() for config in job.values()]
            with ExitStack() as locks:
                for directory in directories:
                    locks.enter_context(directory.locked())
                attempt_count = 0
                while attempt_count < _MAX_ATTEMPTS:
                    attempt_count += 1
                    try:
                        run_files = [read_run_files(directory) for directory in directories]
                        for update_ref in remote_function.remote(configs, run_files, user_files_ref):
                            for directory, files in zip(directories, ray.get(update_ref), strict=True):
                                write_run_files(directory, files)
                            attempt_count = 0
                        for directory in directories:
                            directory.mark_finished()
                        return None
                    except worker_loss_errors:
                        continue
                    except ray.exceptions.RayError as error:
                        return str(getattr(error, "cause", error))
            return f"The worker was lost {_MAX_ATTEMPTS} consecutive times without saving a checkpoint."

        yield Backend(run_job, _MAX_CONCURRENT_JOBS)


def _train_on_node(
    configs: Sequence[Mapping[str, object]], run_files: Sequence[FileContents], user_files: FileContents
) -> Iterator[list[FileContents]]:
    """Train one job in a temporary directory. Yield the files of its runs after each checkpoint and at the end."""
    with tempfile.TemporaryDirectory() as temporary_name:
        root = Path(temporary_name)
        write_user_files(root, user_files)
        directories = [RunDirectory(root / _REMOTE_RUNS_DIRECTORY / str(index)) for index in range(len(configs))]
        for directory, files in zip(directories, run_files, strict=True):
            write_run_files(directory, files)
        configs_by_path = {str(directory.path): config for directory, config in zip(directories, configs, strict=True)}
        sent_mtimes = _get_checkpoint_mtimes(directories)
        with TrainingProcess(configs_by_path, cwd=root) as process:
            while not process.wait(_CHECKPOINT_POLL_SECONDS):
                mtimes = _get_checkpoint_mtimes(directories)
                if mtimes != sent_mtimes:
                    sent_mtimes = mtimes
                    yield [read_run_files(directory, include_family=False) for directory in directories]
            if message := process.read_error_message():
                # The caller retries after a ChildProcessError.
                raise ChildProcessError(message) if process.was_killed else InputError(message)
        yield [read_run_files(directory) for directory in directories]


def _get_checkpoint_mtimes(directories: Sequence[RunDirectory]) -> list[int]:
    checkpoints = [directory.checkpoint for directory in directories]
    return [checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0 for checkpoint in checkpoints]
