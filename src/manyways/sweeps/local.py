"""The local backend: each job trains in a new interpreter, since JAX cannot be forked and crashes need isolation."""

import json
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock

from manyways.config.schema import Config
from manyways.numerics.devices import get_usable_cores, is_cpu_backend
from manyways.sweeps import worker

RunConfigs = Mapping[Path, Config]  # by run directory


class Backend(NamedTuple):
    """Where jobs run. A job is one run, or several seeds of a group that train in one process."""

    run_job: Callable[[RunConfigs], str | None]  # blocks; returns an error message, or None on success
    max_concurrent_jobs: int


class TrainingProcess:
    """A worker subprocess, which is killed when the context exits."""

    def __init__(
        self, configs: Mapping[str, Mapping[str, object]], cores: Sequence[int] = (), cwd: Path | None = None
    ) -> None:
        """`configs` maps each run directory to its config. An empty `cores` sets no CPU affinity."""
        self._resources = ExitStack()
        self._stderr = self._resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        lock_path = str(Path(self._resources.enter_context(tempfile.TemporaryDirectory()), "parent.lock"))
        self._resources.enter_context(FileLock(lock_path))
        with tempfile.TemporaryFile("w+") as request_file:
            json.dump(worker.WorkerRequest(configs=configs, cores=cores, parent_lock_path=lock_path), request_file)
            request_file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__],
                stdin=request_file,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                cwd=cwd,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._process.kill()
        self._process.wait()
        self._resources.close()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for up to `timeout` seconds, and return whether the process has exited."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode is not None

    @property
    def was_killed(self) -> bool:
        return self._process.returncode < 0

    def read_error_message(self) -> str | None:
        """Return the last line of stderr if the process failed, and None if it succeeded."""
        if not self._process.returncode:
            return None
        self._stderr.seek(0)
        stderr_lines = self._stderr.read().strip().splitlines()
        if self.was_killed or not stderr_lines:
            return f"The worker process exited with status {self._process.returncode}."
        return stderr_lines[-1]


@contextmanager
def open_local_backend(num_workers: int | None, num_jobs: int) -> Iterator[Backend]:
    """Partition the CPU cores among `num_workers` concurrent processes: by default one for each core."""
    cores = get_usable_cores()
    default_num_workers = len(cores) if is_cpu_backend() else 1  # one process saturates a GPU
    num_workers = min(num_workers or default_num_workers, num_jobs)
    free_core_sets: queue.Queue[list[int]] = queue.Queue()
    for index in range(num_workers):
        free_core_sets.put(cores[index::num_workers] or [cores[index % len(cores)]])

    def run_job(job: RunConfigs) -> str | None:
        configs = {str(path): config.as_dict() for path, config in job.items()}
        core_set = free_core_sets.get()
        try:
            with TrainingProcess(configs, core_set) as process:
                process.wait()
                return process.read_error_message()
        finally:
            free_core_sets.put(core_set)

    yield Backend(run_job, num_workers)
