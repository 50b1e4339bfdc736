"""The return and features of a running episode, and their means over finished episodes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from manyways.core.features import Feature


class LiveStatistics:
    """Accumulates for each agent. An undefined value, such as a final feature before the end, is NaN.

    Attributes:
        episode_count: the episodes in `mean_return` and `mean_features`.
    """

    def __init__(self, features: Sequence[Feature], num_agents: int) -> None:
        self._is_mean = np.array([feature.function == "mean" for feature in features])
        self._is_total = np.array([feature.aggregation == "total" for feature in features])
        self._returns = np.zeros(num_agents)
        self._value_sums = np.zeros((num_agents, len(features)))
        self._weight_sums = np.zeros((num_agents, len(features)))
        self._has_stepped = False
        self.latest_features = np.zeros((num_agents, len(features)))
        self.discard_history()

    def start_episode(self) -> None:
        for array in (self._returns, self._value_sums, self._weight_sums):
            array.fill(0)
        self._has_stepped = False
        self._is_episode_mixed = False

    def discard_history(self) -> None:
        """Forget what other settings produced: the finished episodes, and the running means over steps."""
        self.episode_count = 0
        self._finished_return_sum = 0.0
        self._finished_feature_sums = np.zeros(len(self._is_mean))
        self._value_sums[:, self._is_mean] = 0
        self._weight_sums[:, self._is_mean] = 0
        self._is_episode_mixed = self._has_stepped

    def add_step(
        self,
        rewards: Float[np.ndarray, " agents"],
        values: Float[np.ndarray, "agents features"],
        weights: Float[np.ndarray, "agents features"] | None,
        has_features: Bool[np.ndarray, " agents"],
    ) -> None:
        self._has_stepped = True
        self._returns += rewards
        self.latest_features[has_features] = values[has_features]
        self._value_sums[has_features] += values[has_features]
        self._weight_sums[has_features] += 1 if weights is None else weights[has_features]

    def finish_episode(
        self, return_agents: Bool[np.ndarray, " agents"], feature_agents: Bool[np.ndarray, " agents"]
    ) -> None:
        """Add the episode to the means, unless the settings changed during it."""
        if not self._is_episode_mixed:
            self.episode_count += 1
            self._finished_return_sum += self.compute_return(return_agents)
            self._finished_feature_sums += np.nan_to_num(self.compute_features(feature_agents))

    def compute_return(self, agents: Bool[np.ndarray, " agents"]) -> float:
        return float(self._returns[agents].mean())

    def compute_features(self, agents: Bool[np.ndarray, " agents"]) -> Float[np.ndarray, " features"]:
        """Pool the steps of `agents`. A total is the mean of their sums so far."""
        weights = np.where(self._is_total, 1, self._weight_sums[agents].mean(0))
        return self._value_sums[agents].mean(0) / np.where(weights == 0, np.nan, weights)

    @property
    def mean_return(self) -> float:
        return self._finished_return_sum / (self.episode_count or np.nan)

    @property
    def mean_features(self) -> Float[np.ndarray, " features"]:
        return self._finished_feature_sums / (self.episode_count or np.nan)
