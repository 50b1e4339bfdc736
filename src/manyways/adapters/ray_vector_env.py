"""Python environments sharded over Ray actors. A lost actor is replaced, and its episodes restart."""

import itertools
import math
import warnings
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from manyways.adapters.ray_worker import RayWorker, WorkerLostError
from manyways.adapters.remote_env_server import RemoteEnvSource
from manyways.adapters.subprocess_vector_env import ShardedVectorEnv
from manyways.core.env import HostStep, Spec, View
from manyways.core.errors import EnvError

_MAX_CONSECUTIVE_LOSSES = 3  # of one shard's worker, with no completed step in between
_CLOSE_TIMEOUT_SECONDS = 5


class RayWorkerPool:
    """The workers of one run, which its training and evaluation batches share."""

    def __init__(self, ray: ModuleType, source: RemoteEnvSource, worker_count: int, timeout_seconds: float) -> None:
        self.env_name = source.name
        self.batch_ids = itertools.count()
        self._ray = ray
        self._start_worker = partial(RayWorker, ray, source, timeout_seconds=timeout_seconds)
        # Workers share the free CPUs if they outnumber them, because a simulator may mostly wait.
        free_cpu_count = max(int(ray.available_resources().get("CPU", 0)), 1)
        cpu_share = 1 / math.ceil(worker_count / free_cpu_count)
        self.workers = [self._start_worker(cpu_share) for _ in range(worker_count)]

    def replace_worker(self, index: int, lost_worker: RayWorker) -> None:
        if self.workers[index] is not lost_worker:  # the shard of another batch has replaced it
            return
        message = f"A Ray worker of {self.env_name} was lost. It is replaced, and its episodes restart."
        warnings.warn(message, stacklevel=1)
        lost_worker.kill()
        self.workers[index] = self._start_worker(0)  # no CPU, because its own may have left with its node

    def close(self) -> None:
        references = [worker.exit_reference for worker in self.workers if worker.disconnect()]
        if references:
            self._ray.wait(references, num_returns=len(references), timeout=_CLOSE_TIMEOUT_SECONDS)
        for worker in self.workers:
            worker.kill()


class _RemoteShard:
    """The instances of one batch on one worker."""

    def __init__(self, pool: RayWorkerPool, worker_index: int, batch_id: int, num_envs: int) -> None:
        self._pool = pool
        self._worker_index = worker_index
        self._worker = pool.workers[worker_index]
        self._batch_id = batch_id
        self._is_lost = np.zeros(num_envs, bool)  # instances that have not been reset since their worker was lost
        self._last_obs: np.ndarray | None = None
        self._loss_count = 0

    def send(self, method_name: str, *arguments: Any) -> None:
        self._request: tuple[Any, ...] = (method_name, *arguments)
        if method_name == "step":
            action, active = arguments
            arguments = (action, active & ~self._is_lost[:, None])
        self._worker.send(self._batch_id, method_name, *arguments)

    def receive(self) -> Any:
        result = self._wait_for_reply()
        method_name, *arguments = self._request
        if method_name == "reset":
            return self._record_reset(arguments[0], result)
        return self._record_step(arguments[1], result) if method_name == "step" else result

    def close(self) -> None:
        self._worker.notify(self._batch_id, "close")

    def _wait_for_reply(self) -> Any:
        needs_reopening = False
        while True:
            try:
                if needs_reopening:
                    self._repeat_request()
                return self._worker.receive()
            except WorkerLostError as error:
                self._replace_worker(error)
                needs_reopening = True

    def _repeat_request(self) -> None:
        if self._request[0] != "open":
            self._worker.send(self._batch_id, "open", len(self._is_lost))
            self._worker.receive()
        self.send(*self._request)

    def _replace_worker(self, error: WorkerLostError) -> None:
        self._loss_count += 1
        if self._loss_count >= _MAX_CONSECUTIVE_LOSSES:
            raise EnvError(
                f"A Ray worker of {self._pool.env_name} was lost {self._loss_count} consecutive times without "
                "completing a step. Every node needs manyways and the environment's packages, and must accept "
                f"connections from this one. The last cause: {error}"
            ) from error
        self._pool.replace_worker(self._worker_index, self._worker)
        self._worker = self._pool.workers[self._worker_index]
        self._is_lost[:] = True

    def _record_reset(self, env_indices: np.ndarray, view: View) -> View:
        if self._last_obs is None:
            self._last_obs = np.zeros((len(self._is_lost), *view.obs.shape[1:]), view.obs.dtype)
        self._last_obs[env_indices] = view.obs
        self._is_lost[env_indices] = False
        return view

    def _record_step(self, active: np.ndarray, step: HostStep) -> HostStep:
        """Truncate each lost episode at its last observation, so that the collector bootstraps it and resets it."""
        view, outcome = step
        is_interrupted = active & self._is_lost[:, None]
        if is_interrupted.any():
            assert self._last_obs is not None and outcome.truncated is not None
            view.obs[is_interrupted] = self._last_obs[is_interrupted]
            outcome = outcome._replace(truncated=outcome.truncated | is_interrupted)
        if (active & ~is_interrupted).any():
            self._loss_count = 0
        self._last_obs = view.obs
        return HostStep(view, outcome)


class RayVectorEnv(ShardedVectorEnv):
    def __init__(self, pool: RayWorkerPool, spec: Spec, num_envs: int) -> None:
        super().__init__(num_envs, min(len(pool.workers), num_envs))
        self.spec = spec
        batch_id = next(pool.batch_ids)
        self._remote_shards = [
            _RemoteShard(pool, index, batch_id, shard.stop - shard.start) for index, shard in enumerate(self.shards)
        ]
        self.call_all_shards("open", [(shard.stop - shard.start,) for shard in self.shards])

    def call_all_shards(self, method_name: str, shard_arguments: Sequence[tuple | None]) -> list[tuple]:
        pending_shards = []
        for shard, arguments in zip(self._remote_shards, shard_arguments, strict=True):
            if arguments is not None:
                shard.send(method_name, *arguments)
                pending_shards.append(shard)
        return [shard.receive() for shard in pending_shards]

    def close(self) -> None:
        for shard in self._remote_shards:
            shard.close()
