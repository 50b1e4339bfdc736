"""The checks of an environment that run before every new training run. They take seconds."""

import time
import warnings
from collections.abc import Iterator
from contextlib import closing

from manyways.adapters.jax_value_validation import validate_jax_values
from manyways.adapters.random_episodes import RandomStep, compute_fingerprint, iterate_random_steps
from manyways.builders.registry import is_built_in
from manyways.builders.turn_probe import check_turn_order
from manyways.core.env import HostVectorEnv
from manyways.core.errors import InputError
from manyways.core.task import Task

_MAX_INFO_EPISODES = 100
_MAX_INFO_SECONDS = 5.0
_MAX_CONTEXT_STEPS = 400
_MIN_CONTEXT_STEPS = 20
_SECONDS_PER_FINGERPRINT = 0.5


def check_env_before_training(task: Task) -> None:
    """Raise InputError if training on `task` would silently fail, and warn if it might."""
    for message in [*validate_env(task), *_find_context_warnings(task)]:
        warnings.warn(message, stacklevel=2)


def validate_env(task: Task) -> list[str]:
    """Raise InputError for a known cause of silent failure. Return the warnings."""
    factory = task.env_factory
    if factory.training_errors:
        raise InputError(" ".join(factory.training_errors))
    if task.spec.turn_based:
        check_turn_order(task)
    if factory.jax_env is not None and not is_built_in(task.name):
        validate_jax_values(task, factory.jax_env)
    return [*factory.training_warnings, *_check_info_keys(task)]


def describe_ineffective_context(task: Task, name: str) -> str:
    bounds = task.ranges[name]
    return (
        f"The context {name!r} changes nothing: episodes at {bounds.low:g} and {bounds.high:g} are identical. "
        f"The environment may read it only once. Pass a setter: {name}=LOW:HIGH@file.py:function."
    )


def _check_info_keys(task: Task) -> Iterator[str]:
    """Run random episodes until `info` has had every key that the features read as 0 where it is absent."""
    describe_missing_key = task.env_factory.describe_missing_info_key
    if describe_missing_key() is None:
        return
    if task.env_factory.is_jittable:  # its keys are the same at every step
        raise InputError(describe_missing_key())
    episode_count = 0
    deadline = time.perf_counter() + _MAX_INFO_SECONDS
    with closing(task.env_factory.open(1)) as envs:
        for step in _iterate_steps(task, envs, {}):
            episode_count += step.is_episode_end
            if describe_missing_key() is None:
                return
            if episode_count == _MAX_INFO_EPISODES or time.perf_counter() > deadline:
                break
    if episode_count:
        raise InputError(
            f"{describe_missing_key()} No step of {episode_count} random-policy episodes had it. If it marks a rare "
            "event, return it as 0 at the other steps."
        )
    yield f"{describe_missing_key()} No episode ended during the check. If the key never appears, the feature is 0."


def _find_context_warnings(task: Task) -> Iterator[str]:
    """Warn of a context with no effect. It is not an error, because a short random episode may not depend on it."""
    step_seconds = task.env_factory.step_seconds
    names = [name for name in task.overridden_contexts if task.ranges[name].low < task.ranges[name].high]
    if not names or not step_seconds:  # other environments declare their contexts
        return
    step_count = min(int(_SECONDS_PER_FINGERPRINT / step_seconds), _MAX_CONTEXT_STEPS)
    if step_count < _MIN_CONTEXT_STEPS:
        return
    with closing(task.env_factory.open(1)) as envs:
        reference = compute_fingerprint(_iterate_steps(task, envs, {}), step_count)
        for name in names:
            steps = _iterate_steps(task, envs, {name: task.ranges[name].high})
            if compute_fingerprint(steps, step_count) == reference:
                yield describe_ineffective_context(task, name)


def _iterate_steps(task: Task, envs: HostVectorEnv, context: dict[str, float]) -> Iterator[RandomStep]:
    """Contexts that are not in `context` take their lowest value."""
    lowest_context = {name: bounds.low for name, bounds in task.ranges.items()}
    return iterate_random_steps(envs, 0, lowest_context | context, task.max_steps)
