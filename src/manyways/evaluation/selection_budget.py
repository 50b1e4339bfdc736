"""How many episodes member selection may run, and how far it has got."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from manyways.core.task import Task
from manyways.core.transition import Transition
from manyways.evaluation.evaluator import get_step_budget
from manyways.policy.family import Family

ProgressCallback = Callable[[str], object]

# Fractions of the training steps. The minimum is cheap relative to training whatever a step costs. More is used where
# a step of evaluation is usually much faster than one of training, if that fits in the time allowance.
_MIN_STEP_FRACTION = 0.12
_JAX_STEP_FRACTION = 0.4
_OFF_POLICY_STEP_FRACTION = 1.0
_MAX_STEP_FRACTION = 2.0
_TIME_FRACTION = 0.11  # with the report, at most a fifth of the training time
_MIN_SECONDS = 6.0
_JAX_IDLE_FACTOR = 1.5  # a batch runs until its longest episode ends
_DEADLINE_GRACE_SECONDS = 15.0  # for compilation, and to finish a batch
_MIN_ON_DEMAND_EPISODES = 200
_DEFAULT_EPISODE_LENGTH = 100
_PROGRESS_INTERVAL_SECONDS = 1.0


class SelectionTimeoutError(Exception):
    """Raised inside a batch of episodes that overruns the time limit."""


@dataclass
class SelectionBudget:
    """A budget in agent steps. It depends on measured time only where `is_time_limited` becomes true."""

    steps: float
    min_steps: float  # `fit_to_time_allowance` never reduces `steps` below it
    steps_per_episode: float  # an estimate, which includes all agents
    is_jittable: bool
    seconds_per_step: float = 0.0  # an upper bound, which `record_chunk` lowers
    time_allowance: float = math.inf
    time_limit: float = math.inf
    max_episodes: float = math.inf
    on_progress: ProgressCallback | None = None
    stage: str = "measuring the anchor"
    used_steps: float = 0.0
    used_episodes: int = 0
    is_time_limited: bool = False
    _start_time: float = field(init=False)
    _chunk_time: float = field(init=False)
    _progress_time: float = -math.inf

    def __post_init__(self) -> None:
        self._start_time = time.perf_counter()
        self._chunk_time = self._start_time

    @classmethod
    def for_training_run(cls, family: Family, task: Task, time_limit: float | None) -> Self:
        """Return a budget that takes about a tenth of the training time, or a few seconds where that is more."""
        training_steps = max(family.summary.get("steps", 0), 1)
        training_seconds = family.summary.get("seconds", 0)
        is_jittable = task.env_factory.is_jittable
        fraction = _JAX_STEP_FRACTION if is_jittable else _MIN_STEP_FRACTION
        if family.config.get("learner") == "sac":
            fraction = _OFF_POLICY_STEP_FRACTION
        short_run_steps = min(get_step_budget(task), _MAX_STEP_FRACTION * training_steps)
        return cls(
            steps=max(fraction * training_steps, short_run_steps),
            min_steps=_MIN_STEP_FRACTION * training_steps,
            steps_per_episode=max(family.summary.get("episode_length", _DEFAULT_EPISODE_LENGTH), 1) * task.spec.agents,
            is_jittable=is_jittable,
            seconds_per_step=training_seconds / training_steps,
            time_allowance=max(_TIME_FRACTION * training_seconds, _MIN_SECONDS),
            time_limit=math.inf if time_limit is None else time_limit,
        )

    @classmethod
    def on_demand(cls, family: Family, task: Task, episode_count: int | None) -> Self:
        """Return a budget of `episode_count` episodes, by default at least that of training. It has no time limit."""
        default = cls.for_training_run(family, task, None)
        if episode_count is not None:
            return cls(math.inf, math.inf, default.steps_per_episode, default.is_jittable, max_episodes=episode_count)
        steps = max(default.steps, get_step_budget(task), _MIN_ON_DEMAND_EPISODES * default.steps_per_episode)
        return cls(steps, steps, default.steps_per_episode, default.is_jittable)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def guaranteed_episodes(self) -> float:
        """The episodes that are affordable before the speed of evaluation is known."""
        steps = self.steps if self.is_jittable else self.min_steps
        return min(steps / self.steps_per_episode, self.max_episodes)

    def count_remaining_episodes(self) -> int:
        steps = self.steps - self.used_steps
        affordable_steps = (self.time_limit - self.elapsed_seconds) / max(self.seconds_per_step, np.finfo(float).eps)
        if affordable_steps < steps:
            self.is_time_limited = True
            steps = affordable_steps
        return int(max(min(steps / self.steps_per_episode, self.max_episodes - self.used_episodes), 0))

    def fit_to_time_allowance(self) -> None:
        """Halve `steps` until they fit. Halving keeps the result independent of small changes in the speed."""
        while self.steps > self.min_steps and self.steps * self.seconds_per_step > self.time_allowance:
            self.steps = max(self.steps / 2, self.min_steps)
            self.is_time_limited = True

    def record_chunk(self, steps: Transition) -> None:
        """Charge `steps`, measure the speed, report progress and enforce `time_limit`."""
        alive = np.asarray(steps.alive)
        now = time.perf_counter()
        self.used_steps += int(alive.sum())
        computed_steps = alive.size / _JAX_IDLE_FACTOR if self.is_jittable else max(alive.sum(), 1)
        self.seconds_per_step = min(self.seconds_per_step, float((now - self._chunk_time) / computed_steps))
        self._chunk_time = now
        if self.on_progress and now - self._progress_time >= _PROGRESS_INTERVAL_SECONDS:
            self._progress_time = now
            fraction = max(self.used_steps / self.steps, self.used_episodes / self.max_episodes)
            self.on_progress(f"selecting members: {self.stage}, {min(fraction, 1):.0%} of the budget used")
        if self.elapsed_seconds > self.time_limit + _DEADLINE_GRACE_SECONDS:
            self.is_time_limited = True
            raise SelectionTimeoutError
