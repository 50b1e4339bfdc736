"""The test of whether a latent's quality is at least the floor, from the episodes so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri, stdtrit

from manyways.evaluation.statistics import ReferenceReturns
from manyways.storage.headers import MemberStatus

# One-sided. It exceeds 95% because the test is repeated as episodes are added.
_CONFIDENCE = 0.965
# With the 90% bound of a feature map, which comes from other episodes, this gives about the same confidence.
_CONFIDENCE_WITH_PREDICTION = 0.85
_REPLICATION_EPISODES = 500
_MAX_REPLICATION_SLACK_FRACTION = 0.5
_FAILURE_SIZE_RANGE = (0.3, 1.0)  # in units of quality


@dataclass(frozen=True)
class FloorEvidence:
    """Statistics of (return - floor * anchor - (1 - floor) * random) / gain over paired episodes.

    Its expectation is quality - floor, so the test includes the noise of the anchor and of the random policy.
    """

    excess: float  # the mean
    std: float
    episode_count: int
    slack: float  # 1 - floor
    failure_size: float  # the quality that a rare failure costs
    is_predicted: bool = False  # whether a feature map's confidence bound already meets the floor

    @property
    def standard_error(self) -> float:
        return self._estimate_std(self.episode_count) / math.sqrt(self.episode_count)

    @property
    def meets_floor(self) -> bool:
        return self.excess >= self.compute_required_excess(self.episode_count)

    @property
    def misses_floor(self) -> bool:
        return self.excess < -float(stdtrit(self.episode_count - 1, _CONFIDENCE)) * self.standard_error

    def compute_required_excess(self, episode_count: float) -> float:
        """Return the smallest `excess` that `episode_count` episodes would accept.

        It is a confidence bound on the quality, widened to a prediction bound on the mean of 500 new episodes.
        Where returns are so noisy that 500 episodes cannot resolve the slack, the widening stops at half the slack.
        """
        std = self._estimate_std(episode_count)
        confidence = _CONFIDENCE_WITH_PREDICTION if self.is_predicted else _CONFIDENCE
        confidence_bound = float(stdtrit(max(episode_count - 1, 1), confidence)) * std / math.sqrt(episode_count)
        prediction_bound = math.hypot(confidence_bound, ndtri(_CONFIDENCE) * std / math.sqrt(_REPLICATION_EPISODES))
        return max(confidence_bound, min(prediction_bound, _MAX_REPLICATION_SLACK_FRACTION * self.slack))

    def _estimate_std(self, episode_count: float) -> float:
        # One unobserved failure is added, or a short series without failures would look like certainty.
        return math.sqrt(self.std**2 + self.failure_size**2 / episode_count)


def explain_rejection(evidence: FloorEvidence) -> tuple[MemberStatus, str]:
    if evidence.misses_floor:
        return "below_floor", "below the floor"
    return "undecided", f"{evidence.episode_count:,} episodes do not show that it meets the floor"


def find_worst_shortfall(returns: Sequence[Float[np.ndarray, " episodes"]]) -> float:
    """Return the most by which an episode of any latent fell below that latent's mean return."""
    return max(float(values.mean() - values.min()) for values in returns)


def compute_floor_evidence(
    returns: Float[np.ndarray, " episodes"],
    reference: ReferenceReturns,
    floor: float,
    worst_shortfall: float,
    is_predicted: bool = False,
) -> FloorEvidence:
    """Compare `returns` with the first episodes of `reference`, whose anchor must beat its random policy."""
    gain = float(reference.anchor.mean() - reference.random.mean())
    paired = reference.truncate(len(returns))
    excess = (returns - floor * paired.anchor - (1 - floor) * paired.random) / gain
    failure_size = float(np.clip(worst_shortfall / gain, *_FAILURE_SIZE_RANGE))
    return FloorEvidence(
        float(excess.mean()), float(excess.std(ddof=1)), len(returns), 1 - floor, failure_size, is_predicted
    )
