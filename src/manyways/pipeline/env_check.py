"""The environment check: runs random episodes to find errors, and estimates the training time."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from manyways.builders.run_spec import RunSpec
from manyways.core.errors import InputError
from manyways.core.task import Task
from manyways.core.transition import Transition
from manyways.pipeline.env_validation import describe_ineffective_context, validate_env
from manyways.rollout.collector import RolloutCollector, make_collector
from manyways.rollout.random_rollouts import iterate_random_rollouts, sample_contexts, start_episodes
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

_NUM_ENVS = 8
_CHUNK_STEPS = 25
_ROLLOUT_SECONDS = 4.0
_MAX_OBSERVATION_VALUES = 5e7  # bounds the memory of the collected transitions
_FINGERPRINT_CHUNKS = 8
_BOUNDS_TOLERANCE = 1e-5
_MAX_LISTED_FEATURES = 8
_TRAINING_SECONDS = 2.0
_WARMUP_UPDATES = 2  # these include compilation, so they are not timed
_MAX_ROLLOUT_SECONDS_FOR_TIMING = 10 / 3  # above this, the environment's speed determines the training time

Contexts = Float[np.ndarray, "envs contexts"]


@dataclass
class CheckResult:
    env: str
    faults: list[str] = field(default_factory=list)  # errors: training would fail, or silently learn the wrong task
    warnings: list[str] = field(default_factory=list)
    agents: int | None = None
    features: list[str] = field(default_factory=list)
    lives: int = 0  # number of completed agent episodes
    mean_length: float | None = None
    random_return: float | None = None
    draws: bool = False  # whether the environment can render frames
    steps_per_second: float | None = None  # under a random policy
    training_steps: int | None = None
    training_seconds: float | None = None  # an estimate, for `training_steps`


def check_env(run_spec: RunSpec) -> CheckResult:
    task = run_spec.task
    result = CheckResult(task.name, agents=task.spec.agents, features=task.feature_names)
    try:
        result.warnings += validate_env(task)
        with closing(make_collector(task, _NUM_ENVS, _CHUNK_STEPS, None)) as collector:
            _check_random_episodes(task, collector, result)
        if not result.faults:
            _estimate_training_time(run_spec, result)
    except InputError as error:
        result.faults.append(str(error))
    return result


def _check_random_episodes(task: Task, collector: RolloutCollector, result: CheckResult) -> None:
    contexts = sample_contexts(task, collector)
    fingerprint = _compute_fingerprint(task, collector, contexts)  # also compiles, before the timed rollout
    steps, seconds = _run_timed_episodes(task, collector, contexts)
    result.steps_per_second = float(steps.valid.sum() / seconds)
    result.lives = int(steps.ended.sum())
    if result.lives:
        result.mean_length = float(steps.episode_step[steps.ended].mean() + 1)
        result.random_return = float(steps.earned[steps.ended].mean())
    result.warnings += _collect_warnings(task, steps)

    if np.array_equal(fingerprint, _compute_fingerprint(task, collector, contexts)):
        result.faults += _find_ineffective_contexts(task, collector, contexts)
    else:
        result.warnings.append(
            "The same seed and actions gave a different episode, so runs will not be reproducible and members will not "
            "be evaluated from equal initial states. Derive every random number from the seed passed to `reset`, for "
            "example through self.np_random."
        )
    try:
        result.draws = _can_render(task, collector)
    except Exception as error:  # each graphics library raises its own exception types
        result.warnings.append(f"Rendering failed, so reports will show plots of the features instead: {error}")


def _compute_fingerprint(task: Task, collector: RolloutCollector, contexts: Contexts) -> Float[np.ndarray, " values"]:
    """Return the observations and rewards at the start of the random episodes, for comparing two runs of them."""
    chunks = list(islice(iterate_random_rollouts(task, collector, contexts), _FINGERPRINT_CHUNKS))
    if not chunks:
        raise InputError(f"{task.name} starts its episodes with no live agent. `reset` must fill `agents`.")
    return np.concatenate([np.append(chunk.next_obs[chunk.valid], chunk.reward[chunk.valid]) for chunk in chunks])


def _run_timed_episodes(task: Task, collector: RolloutCollector, contexts: Contexts) -> tuple[Transition, float]:
    chunks = []
    start_time = time.perf_counter()
    for chunk in iterate_random_rollouts(task, collector, contexts):
        chunks.append(chunk)
        timed_out = time.perf_counter() - start_time > _ROLLOUT_SECONDS
        if timed_out or len(chunks) * chunk.obs.size > _MAX_OBSERVATION_VALUES:
            break
    seconds = time.perf_counter() - start_time
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *chunks), seconds


def _find_ineffective_contexts(task: Task, collector: RolloutCollector, contexts: Contexts) -> Iterator[str]:
    """Yield an error for each configured context whose two extremes give identical episodes."""
    for column, (name, bounds) in enumerate(task.ranges.items()):
        if name not in task.overridden_contexts or bounds.low == bounds.high:
            continue
        fingerprints = []
        for value in (bounds.low, bounds.high):
            extreme_contexts = contexts.copy()
            extreme_contexts[:, column] = value
            fingerprints.append(_compute_fingerprint(task, collector, extreme_contexts))
        if np.array_equal(fingerprints[0], fingerprints[1]):
            yield describe_ineffective_context(task, name)


def _collect_warnings(task: Task, steps: Transition) -> Iterator[str]:
    box = spaces.flatten_space(task.obs.space)
    assert isinstance(box, spaces.Box)
    obs = steps.next_obs[steps.valid]
    tolerance = _BOUNDS_TOLERANCE * (1 + np.abs(obs))
    out_of_bounds = np.argwhere((obs < box.low - tolerance) | (obs > box.high + tolerance))
    if len(out_of_bounds):
        step_index, column = out_of_bounds[0]
        yield (
            f"The observation {task.obs.names[column]} was {obs[step_index, column]:g}, outside its declared range of "
            f"{box.low[column]:g} to {box.high[column]:g}. Training still works, but widen the space or fix the value."
        )

    episode_lengths = steps.episode_step + 1
    if task.uses_default_time_limit and not (steps.ended & (episode_lengths < task.max_steps)).any():
        yield (
            f"No episode ended within {episode_lengths.max():,} steps, and the environment declares no time limit. "
            f"Episodes are truncated at {task.max_steps:,} steps; set max_steps to the intended length."
        )

    returns = steps.earned[steps.ended]
    if len(returns) > 1 and not np.ptp(returns):
        yield (
            f"All {len(returns)} random-policy episodes had return {returns[0]:g}, so the reward may be too sparse. "
            "Add reward shaping, or sample initial states closer to the goal."
        )

    constant_features = np.array(task.feature_names)[np.ptp(steps.features[steps.valid], axis=0) == 0]
    if task.selected_features and constant_features.size:
        names = ", ".join(constant_features[:_MAX_LISTED_FEATURES])
        yield f"These features never changed under a random policy: {names}. Check that actions can affect them."


def _estimate_training_time(run_spec: RunSpec, result: CheckResult) -> None:
    config = run_spec.config
    steps_per_second = result.steps_per_second or 1.0
    rollout_steps = config.learner_settings.envs * config.learner_settings.rollout
    if rollout_steps / steps_per_second < _MAX_ROLLOUT_SECONDS_FOR_TIMING:
        steps_per_second = _measure_training_speed(run_spec)
    step_limit = config.steps or math.inf
    steps_within_minutes = 60 * (config.minutes or math.inf) * steps_per_second
    result.training_steps = round(min(step_limit, steps_within_minutes))
    result.training_seconds = result.training_steps / steps_per_second


def _measure_training_speed(run_spec: RunSpec) -> float:
    """Return the steps per second of a few real training iterations."""
    with closing(Trainer(run_spec)) as trainer, ThreadedExecutor(trainer) as executor:
        update_count = 0
        while update_count < _WARMUP_UPDATES:
            update_count += "value_loss" in executor.run_iteration(0)
        start_steps = trainer.counters.steps
        start_time = time.perf_counter()
        while time.perf_counter() - start_time < _TRAINING_SECONDS:
            executor.run_iteration(0)
        return (trainer.counters.steps - start_steps) / (time.perf_counter() - start_time)


def _can_render(task: Task, collector: RolloutCollector) -> bool:
    def render_first_frame(source: RolloutCollector) -> bool:
        return source.render(start_episodes(task, source, sample_contexts(task, source))) is not None

    if task.env_factory.is_jittable or task.fixed_num_envs is not None:
        return render_first_frame(collector)
    # Worker processes do not render. A report records one instance in this process, so test that.
    with closing(make_collector(task, 1, 1, None)) as single_env_collector:
        return render_first_frame(single_env_collector)
