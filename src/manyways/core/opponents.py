"""The interface of opponents whose policies may change between episodes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Float

FamilyT = TypeVar("FamilyT")  # `policy.family.Family`, which is in a higher layer


class OpponentSampler(ABC, Generic[FamilyT]):
    """A value of `others` that chooses a family and a latent for each opponent in each episode."""

    @abstractmethod
    def check_agents(self, agent_ids: Sequence[Hashable]) -> None:
        """Raise InputError if the sampler does not fit an environment that has the agents `agent_ids`."""

    @abstractmethod
    def sample_opponent(
        self, agent_id: Hashable, episode_seed: int
    ) -> tuple[FamilyT, Float[np.ndarray, " latent"]] | None:
        """Return the family and the latent of `agent_id`, or None for random actions.

        All agents in one episode of one environment instance receive the same `episode_seed`.
        """
