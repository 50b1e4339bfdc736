"""Tracks the weights that preceded a run's highest mean training return. See `training.fallback` for their use."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from manyways.builders.run_spec import RunSpec
from manyways.core.method import Method, Setup
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.policy import Policy

_MIN_WINDOW_ITERATIONS = 4
_MIN_WINDOW_EPISODES = 32
# Short episodes end first, so the mean is biased until the ended episodes account for this fraction of the steps.
_MIN_ENDED_STEP_FRACTION = 0.8


def can_fall_back(run_spec: RunSpec, setup: Setup) -> bool:
    """Return False if the return can decrease in a healthy run: other agents learn, or diversity has no floor."""
    spec = run_spec.task.spec
    has_learning_opponents = bool(run_spec.config.teams) or (spec.agents > 1 and spec.rewards != "shared")
    return not has_learning_opponents and (setup.has_floor or type(run_spec.method) is Method)


@stored_keys("policy", "start_steps", "iterations", "steps", "episodes", "return_sum", "length_sum")
class ReturnWindow(NamedTuple):
    """Totals over consecutive iterations. `policy` is from their start, because the last update may be the collapse."""

    policy: Policy
    start_steps: Int[np.ndarray, ""] | np.int64
    iterations: Float[np.ndarray, ""] | np.float64 = np.float64(0)
    steps: Float[np.ndarray, ""] | np.float64 = np.float64(0)
    episodes: Float[np.ndarray, ""] | np.float64 = np.float64(0)
    return_sum: Float[np.ndarray, ""] | np.float64 = np.float64(0)
    length_sum: Float[np.ndarray, ""] | np.float64 = np.float64(0)

    @property
    def mean_return(self) -> float:
        return float(self.return_sum / self.episodes) if self.episodes else -np.inf

    def add_iteration(self, metrics: Mapping[str, float]) -> "ReturnWindow":
        return self._replace(
            iterations=self.iterations + 1,
            steps=self.steps + metrics["steps"],
            episodes=self.episodes + metrics["episodes"],
            return_sum=self.return_sum + metrics["return_sum"],
            length_sum=self.length_sum + metrics["length_sum"],
        )

    def is_complete(self, num_agent_slots: int) -> bool:
        """With an episode for each agent slot, the window is at least as long as an average episode."""
        return bool(
            self.iterations >= _MIN_WINDOW_ITERATIONS
            and self.episodes >= max(_MIN_WINDOW_EPISODES, num_agent_slots)
            and self.length_sum >= _MIN_ENDED_STEP_FRACTION * self.steps
        )


@stored_keys("best", "current", "first_return")
class BestWeights(NamedTuple):
    """The complete window with the highest mean return, and the current one. Policies are referenced, not copied."""

    best: ReturnWindow  # has no episodes until a window is complete
    current: ReturnWindow
    first_return: Float[np.ndarray, ""] | np.float64  # of the first complete window

    @classmethod
    def initialize(cls, policy: Policy) -> "BestWeights":
        empty_window = ReturnWindow(policy, np.int64(0))
        return cls(empty_window, empty_window, np.float64(0))

    def start_window_if_due(self, policy: Policy, steps: int, num_agent_slots: int) -> "BestWeights":
        """`policy` is the one after `steps` steps. A fused executor has it only between two chunks of iterations."""
        if self.current.iterations and not self.current.is_complete(num_agent_slots):
            return self
        return self._replace(current=ReturnWindow(policy, np.int64(steps)))

    def add_iteration(self, metrics: Mapping[str, float], num_agent_slots: int) -> "BestWeights":
        if self.current.is_complete(num_agent_slots):
            return self
        window = self.current.add_iteration(metrics)
        if not window.is_complete(num_agent_slots):
            return self._replace(current=window)
        first_return = self.first_return if self.best.episodes else np.float64(window.mean_return)
        best = window if window.mean_return >= self.best.mean_return else self.best
        return BestWeights(best, window, first_return)
