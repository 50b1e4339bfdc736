"""The defaults of a new run that follow from its environment's episodes and workers."""

import math
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from manyways.adapters.random_episodes import iterate_random_steps, preserve_global_generators
from manyways.builders.registry import is_built_in
from manyways.config.schema import Config
from manyways.core.errors import EnvError
from manyways.core.task import Task
from manyways.rollout.collector import make_collector
from manyways.rollout.random_rollouts import iterate_random_rollouts, sample_contexts

_PROBE_LIMIT_FACTOR = 5  # of the default time limit
_MAX_PROBE_SECONDS = 5.0  # in the environment's own steps
_JAX_CHUNK_STEPS = 500
_TIME_LIMIT_MARGIN = 2  # other episodes may be longer than the probed one
# With a single instance in each worker, the round trip is a large part of a step.
_MIN_ENVS_FOR_MANY_WORKERS = 32


def fit_time_limit(config: Config, task: Task) -> Task:
    """Raise the default time limit of `task` if its environment declares none, but ends longer episodes itself."""
    if not task.uses_default_time_limit or "max_steps" in config.model_fields_set or is_built_in(config.env):
        return task
    if task.spec.turn_based:  # its adapter has already taken the limit, and board games are far shorter
        return task
    probe_limit = _PROBE_LIMIT_FACTOR * task.max_steps
    if task.env_factory.is_jittable:
        length = _measure_jax_episode(task, probe_limit)
        if length is None:  # on a Python environment, the collector warns when it truncates an episode
            warnings.warn(
                f"{task.name} declares no time limit, and a random-policy episode did not end within {probe_limit:,} "
                f"steps. Episodes are truncated at {task.max_steps:,} steps; set max_steps to the intended length.",
                stacklevel=1,
            )
    else:
        length = _measure_python_episode(task, probe_limit)
    if length is None or length <= task.max_steps:
        return task
    max_steps = _TIME_LIMIT_MARGIN * length
    warnings.warn(
        f"{task.name} declares no time limit, and a random-policy episode took {length:,} steps, so the run uses "
        f"max_steps={max_steps}. Set max_steps to the intended length.",
        stacklevel=1,
    )
    return replace(task, spec=replace(task.spec, max_steps=max_steps), uses_default_time_limit=False)


def add_env_defaults(defaults: Mapping[str, Any], config: Config, task: Task) -> dict[str, Any]:
    """Add the result of `fit_time_limit` to config-shaped `defaults`, and an instance for each of `config.workers`."""
    result = dict(defaults)
    if not (task.uses_default_time_limit or task.env_factory.spec.max_steps):
        result["max_steps"] = task.max_steps
    learner = defaults["learner"]
    if config.workers and config.workers > defaults[learner]["envs"] and task.env_factory.open_in_process:
        envs_per_worker = math.ceil(_MIN_ENVS_FOR_MANY_WORKERS / config.workers)
        result[learner] = {**defaults[learner], "envs": envs_per_worker * config.workers}
    return result


def _measure_jax_episode(task: Task, max_steps: int) -> int | None:
    """Return the length of a random-policy episode, or None if it does not end before `max_steps`."""
    probe_task = replace(task, spec=replace(task.spec, max_steps=max_steps))
    with closing(make_collector(probe_task, 1, _JAX_CHUNK_STEPS, None)) as collector:
        chunks = iterate_random_rollouts(probe_task, collector, sample_contexts(task, collector))
        length = sum(int(chunk.valid.any(1).sum()) for chunk in chunks)
    return length if length < max_steps else None


def _measure_python_episode(task: Task, max_steps: int) -> int | None:
    """Like `_measure_jax_episode`, but also return None if the environment is too slow to exceed the default limit."""
    step_seconds = task.env_factory.step_seconds
    if not step_seconds or _MAX_PROBE_SECONDS / step_seconds <= task.max_steps:
        return None
    step_count = min(max_steps, int(_MAX_PROBE_SECONDS / step_seconds))
    context = {name: bounds.low for name, bounds in task.ranges.items()}
    with closing(task.env_factory.open(1)) as envs, preserve_global_generators():
        steps = islice(iterate_random_steps(envs, 0, context), step_count)
        try:
            return next((index for index, step in enumerate(steps) if step.is_episode_end), None)
        except EnvError:  # training or `check` reports it
            return None
