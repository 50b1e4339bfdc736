"""The share of the training time on CartPole-v1 that validating `reset` and `step` takes.

python benchmarks/validation_cost.py

Whole runs vary by more than that share, so it times each call with the validation and with plain NumPy conversions.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from unittest import mock

import numpy as np

from manyways.adapters import from_gymnasium
from manyways.adapters.result_validation import StepBatch
from manyways.builders.run_spec import build_run_spec
from manyways.core.env import HostVectorEnv
from manyways.core.observation_layout import ObsLayout
from manyways.numerics.jax_config import use_jax_settings
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

ITERATIONS = 10
PAIRS = 500
RANDOM_EPISODE_STEPS = 22  # the shortest episodes, and so the most resets


def convert_step_results(results: Sequence[tuple]) -> StepBatch:
    observations, rewards, terminated, truncated, infos = zip(*results, strict=False)
    return StepBatch(observations, np.array(rewards), np.array(terminated), np.array(truncated), infos)


@contextmanager
def skip_validation() -> Iterator[None]:
    with (
        mock.patch.object(from_gymnasium, "validate_step_results", convert_step_results),
        mock.patch.object(from_gymnasium, "call_reset", lambda env, seed: env.reset(seed=seed)),
        mock.patch.object(ObsLayout, "flatten_sequence", lambda self, observations, _=False: np.array(observations)),
    ):
        yield


def time_env_calls(envs: HostVectorEnv, is_validated: bool) -> tuple[float, float]:
    """Return the seconds of one reset of one instance, and of one step of all instances."""
    indices = np.arange(envs.num_envs)
    action = np.zeros((envs.num_envs, 1), int)
    with nullcontext() if is_validated else skip_validation():
        view = envs.reset(indices, indices, {})
        start_time = time.perf_counter()
        envs.reset(indices[:1], indices[:1], {})
        reset_time = time.perf_counter()
        envs.step(action, view.alive)
        return reset_time - start_time, time.perf_counter() - reset_time


@use_jax_settings()
def main() -> None:
    run_spec = build_run_spec("CartPole-v1", {"workers": 1})
    iteration_seconds = []
    with closing(Trainer(run_spec)) as trainer, ThreadedExecutor(trainer) as executor:
        for _ in range(ITERATIONS):
            start_time = time.perf_counter()
            executor.run_iteration(0)
            iteration_seconds.append(time.perf_counter() - start_time)
    settings = run_spec.config.ppo
    with closing(run_spec.task.env_factory.open(settings.envs)) as envs:
        seconds = np.array([[time_env_calls(envs, flag) for flag in (True, False)] for _ in range(PAIRS)])
    reset_cost, step_cost = np.median(seconds[:, 0] - seconds[:, 1], axis=0)
    reset_count = settings.envs * settings.rollout / RANDOM_EPISODE_STEPS
    share = (reset_count * reset_cost + settings.rollout * step_cost) / min(iteration_seconds)
    print(f"Validation adds {1e6 * reset_cost:.1f} us to a reset, and {1e6 * step_cost:.1f} us to a step of the batch")
    print(f"That is {share:.1%} of the fastest iteration, {min(iteration_seconds):.3f} s")


if __name__ == "__main__":
    main()
