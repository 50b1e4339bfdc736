"""One run whose environment steps on a Ray cluster. The learner stays in the calling process."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from manyways.adapters.ray_vector_env import RayVectorEnv, RayWorkerPool
from manyways.adapters.remote_env_server import RemoteEnvSource
from manyways.adapters.subprocess_vector_env import OpenFunction, pickle_open_function
from manyways.builders.run_spec import RunSpec
from manyways.core.env import HostVectorEnv
from manyways.core.errors import InputError
from manyways.sweeps.file_transfer import read_env_files
from manyways.sweeps.ray_connection import open_ray_connection


@contextmanager
def use_ray_env_workers(run_spec: RunSpec, address: str | None) -> Iterator[RunSpec]:
    """Yield `run_spec` with its environment's workers on the cluster at `address`, or unchanged if that is None.

    The address is not a config key, so that a stored run never opens a connection by itself.
    """
    if address is None:
        yield run_spec
        return
    config = run_spec.config
    factory = run_spec.task.env_factory
    open_in_process = _get_open_function(run_spec)
    source = RemoteEnvSource(
        name=config.env,
        pickled_open_envs=pickle_open_function(config.env, open_in_process),
        working_directory=Path.cwd().as_posix(),
        files=read_env_files(config),
        import_paths=_list_import_paths(),
    )
    with open_ray_connection(address) as ray:
        cpu_count = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        worker_count = min(config.workers or cpu_count, config.learner_settings.envs)
        with closing(RayWorkerPool(ray, source, worker_count, config.worker_timeout_seconds)) as pool:

            def open_envs(num_envs: int) -> HostVectorEnv:
                # Checks and clips use a single instance, and workers do not render.
                return RayVectorEnv(pool, factory.spec, num_envs) if num_envs > 1 else open_in_process(1)

            yield replace(run_spec, task=replace(run_spec.task, env_factory=replace(factory, open=open_envs)))


def _get_open_function(run_spec: RunSpec) -> OpenFunction:
    """Raise InputError unless the environment can run in several processes."""
    config = run_spec.config
    factory = run_spec.task.env_factory
    if factory.fixed_num_envs is not None:
        reason = f"{config.env} {factory.fixed_num_envs_reason}"
    elif factory.open_in_process is None:
        reason = f"{config.env} runs in the training process. Only Gymnasium and PettingZoo environments have workers"
    elif config.learner_settings.envs == 1:
        reason = f"{config.learner}.envs is 1, and a single instance runs in the training process"
    else:
        return factory.open_in_process
    raise InputError(f"The setting ray has no effect: {reason}.")


def _list_import_paths() -> list[str]:
    """Return `sys.path`, with the entries under the working directory made relative to it."""
    paths = [Path(entry).resolve() for entry in sys.path]
    root = Path.cwd()
    return [(path.relative_to(root) if path.is_relative_to(root) else path).as_posix() for path in paths]
