"""Slow Python environments sharded over worker processes. The calling process steps the first shard.

See `worker_process` for the workers themselves.
"""

import itertools
import pickle
from abc import abstractmethod
from collections.abc import Callable, Sequence

import cloudpickle
import numpy as np
from jaxtyping import Bool, Int

from manyways.adapters.nested import index_nested
from manyways.adapters.worker_process import WorkerProcess
from manyways.core.env import ArrayTree, Context, HostStep, HostVectorEnv, Outcome, View
from manyways.core.errors import InputError

# Below these durations, a message to a worker costs about as much as the steps that it offloads.
_MIN_STEP_SECONDS = 60e-6
_MIN_SHARD_SECONDS = 500e-6

OpenFunction = Callable[[int], HostVectorEnv]  # num_envs -> instances in the current process


def make_host_vector_env(
    name: str,
    open_envs: OpenFunction,
    num_envs: int,
    *,
    workers: int | None,
    num_cores: int,
    step_seconds: float,
    timeout_seconds: float,
) -> HostVectorEnv:
    """Open `num_envs` instances in `workers` processes; with None, in as many as `step_seconds` justifies."""
    process_count = min(workers or _choose_process_count(num_envs, num_cores, step_seconds), num_envs)
    if process_count > 1:
        try:
            return SubprocessVectorEnv(name, open_envs, num_envs, process_count, timeout_seconds)
        except InputError:
            # One process gives the same results, so this is an error only if the user requested workers.
            if workers is not None:
                raise
    return open_envs(num_envs)


def _choose_process_count(num_envs: int, num_cores: int, step_seconds: float) -> int:
    if step_seconds <= _MIN_STEP_SECONDS:
        return 1
    return min(num_cores, int(num_envs * step_seconds / _MIN_SHARD_SECONDS))


def pickle_open_function(name: str, open_envs: OpenFunction) -> bytes:
    try:
        return cloudpickle.dumps(open_envs)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"{name} cannot be sent to a worker process ({error}). Construct that object inside the function that "
            "creates the environment, or run in one local process with workers=1."
        ) from error


class ShardedVectorEnv(HostVectorEnv):
    """Instances split into contiguous shards that are stepped in parallel. Results do not depend on the split."""

    def __init__(self, num_envs: int, shard_count: int) -> None:
        boundaries = np.linspace(0, num_envs, shard_count + 1).round().astype(int).tolist()
        self.num_envs = num_envs
        self.shards = [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        shard_arguments = []
        for shard in self.shards:
            in_shard = (shard.start <= env_indices) & (env_indices < shard.stop)
            arguments = (env_indices[in_shard] - shard.start, seeds[in_shard], index_nested(context, in_shard))
            shard_arguments.append(arguments if in_shard.any() else None)
        return View._make(_concatenate_fields(self.call_all_shards("reset", shard_arguments)))

    def step(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        shard_arguments = [(index_nested(action, shard), active[shard]) for shard in self.shards]
        views, outcomes = zip(*self.call_all_shards("step", shard_arguments), strict=True)
        return HostStep(View._make(_concatenate_fields(views)), Outcome._make(_concatenate_fields(outcomes)))

    @abstractmethod
    def call_all_shards(self, method_name: str, shard_arguments: Sequence[tuple | None]) -> list[tuple]:
        """Call the method in parallel on every shard whose arguments are not None. Results are in shard order."""


class SubprocessVectorEnv(ShardedVectorEnv):
    def __init__(
        self, name: str, open_envs: OpenFunction, num_envs: int, process_count: int, timeout_seconds: float
    ) -> None:
        super().__init__(num_envs, process_count)
        pickled_open_envs = pickle_open_function(name, open_envs)
        self.local_envs = open_envs(self.shards[0].stop)
        self.spec = self.local_envs.spec
        self.workers: list[WorkerProcess] = []
        try:
            self.workers.extend(WorkerProcess(name, timeout_seconds) for _ in self.shards[1:])
            for worker, shard in zip(self.workers, self.shards[1:], strict=True):
                worker.send(pickled_open_envs, shard.stop - shard.start)
            for worker in self.workers:
                worker.receive()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.local_envs.close()

    def call_all_shards(self, method_name: str, shard_arguments: Sequence[tuple | None]) -> list[tuple]:
        local_arguments, *worker_arguments = shard_arguments
        pending_workers = []
        for worker, arguments in zip(self.workers, worker_arguments, strict=True):
            if arguments is not None:
                worker.send(method_name, *arguments)
                pending_workers.append(worker)
        results = [] if local_arguments is None else [getattr(self.local_envs, method_name)(*local_arguments)]
        return results + [worker.receive() for worker in pending_workers]


def _concatenate_fields(records: Sequence[tuple]) -> list[np.ndarray | None]:
    return [None if fields[0] is None else np.concatenate(fields) for fields in zip(*records, strict=True)]
