"""The source of a task's environment instances, and its capabilities."""

from collections.abc import Callable
from dataclasses import dataclass

from manyways.core.env import Env, HostVectorEnv, Spec


@dataclass(frozen=True, eq=False)
class EnvFactory:
    """Creates environment instances, and states what callers would otherwise infer from their type."""

    spec: Spec  # as the environment declares it; `Task.spec` also has the run's overrides
    open: Callable[[int], HostVectorEnv]  # num_envs -> instances stepped from Python; the caller closes them
    jax_env: Env | None = None  # the same environment as pure JAX functions
    fixed_num_envs: int | None = None  # if set, all callers of `open` share one batch of this size
    step_seconds: float | None = None  # median duration of one instance's step; None if it was not measured
    fixed_num_envs_reason: str = ""  # completes a sentence that begins with the environment's name
    # These apply to a new run only, so that a stored run on the same environment can still be evaluated and resumed.
    training_errors: tuple[str, ...] = ()
    training_warnings: tuple[str, ...] = ()
    # Describes a key that the features read and that no `info` has had so far; None if there is no such key.
    describe_missing_info_key: Callable[[], str | None] = lambda: None
    # Picklable; opens instances in the process that calls it. None if the environment cannot run in workers.
    open_in_process: Callable[[int], HostVectorEnv] | None = None

    @property
    def is_jittable(self) -> bool:
        return self.jax_env is not None
