"""Device placement. On several devices, env instances and minibatches are sharded and weights are replicated."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TreeT = TypeVar("TreeT")
ResultT = TypeVar("ResultT")
ParametersT = ParamSpec("ParametersT")

_BATCH_AXIS = "batch"
# Without WHILE, every loop iteration waits for the host. CONCURRENT lets independent kernels overlap.
_CUDA_GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


def is_cpu_backend() -> bool:
    """Callers branch on this: a CPU is fastest on chunks that fit its cache, a GPU on few large operations."""
    return jax.default_backend() == "cpu"


def get_usable_cores() -> list[int]:
    """Return the indices of the CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def move_to_cpu(weights: TreeT) -> TreeT:
    """Copy `weights` to the CPU so that jitted calls run there.

    For small batches, the host-to-GPU transfer takes longer than the forward pass.
    """
    is_cpu_disabled = "cpu" not in (jax.config.values["jax_platforms"] or "cpu")
    if is_cpu_backend() or is_cpu_disabled:
        return weights
    return jax.device_put(weights, jax.local_devices(backend="cpu")[0])


@dataclass(frozen=True)
class Devices:
    """The first `count` local devices."""

    count: int = 1

    def compile(
        self, function: Callable[..., ResultT], donate_argnums: int | tuple[int, ...] = (), **compiler_options: Any
    ) -> Callable[..., ResultT]:
        """Apply `jax.jit` to a function that contains loops. On a single GPU, the loops become CUDA graphs."""
        use_cuda_graphs = self.count == 1 and not is_cpu_backend()
        default_options = _CUDA_GRAPH_OPTIONS if use_cuda_graphs else {}
        return jax.jit(function, donate_argnums=donate_argnums, compiler_options=default_options | compiler_options)

    def shard(self, tree: TreeT, axis: int = 0) -> TreeT:
        """Partition `axis` of every array in `tree` across the devices."""
        return self._constrain_sharding(tree, PartitionSpec(*[None] * axis, _BATCH_AXIS))

    def replicate(self, tree: TreeT) -> TreeT:
        """Keep a complete copy of `tree` on each device."""
        return self._constrain_sharding(tree, PartitionSpec())

    def make_executor(self, max_workers: int) -> Executor:
        """Return a thread pool if compiled calls can overlap, and otherwise an executor that runs them inline."""
        # Two concurrent multi-device programs can deadlock in their collectives.
        # On a single core, threads only evict each other's data from the cache.
        can_overlap = self.count == 1 and (len(get_usable_cores()) > 1 or not is_cpu_backend())
        return ThreadPoolExecutor(max_workers) if can_overlap else _InlineExecutor()

    def _constrain_sharding(self, tree: TreeT, partition: PartitionSpec) -> TreeT:
        if self.count == 1:
            return tree
        mesh = Mesh(jax.local_devices()[: self.count], (_BATCH_AXIS,))
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, partition))


class _InlineExecutor(Executor):
    def submit(
        self, function: Callable[ParametersT, ResultT], /, *args: ParametersT.args, **kwargs: ParametersT.kwargs
    ) -> Future[ResultT]:
        future: Future[ResultT] = Future()
        future.set_result(function(*args, **kwargs))
        return future


ONE_DEVICE = Devices()
