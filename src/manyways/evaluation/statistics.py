"""Returns and quality with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from manyways.evaluation.evaluator import Episodes
from manyways.numerics.returns import compute_quality
from manyways.policy.family import Member

DEFAULT_FLOOR = 0.9
_CI_UPPER_QUANTILE = 0.975


def compute_ci_half_width(values: Float[np.ndarray, " samples"]) -> float:
    """Return the half-width of the 95% Student's t confidence interval of the mean, or 0 for one sample."""
    count = len(values)
    if count <= 1:
        return 0.0
    return float(stdtrit(count - 1, _CI_UPPER_QUANTILE) * values.std(ddof=1) / np.sqrt(count))


@dataclass(frozen=True)
class ReferenceReturns:
    """Paired returns of the random policy (quality 0) and the anchor (quality 1), from the same start states."""

    random: Float[np.ndarray, " episodes"]
    anchor: Float[np.ndarray, " episodes"]

    @property
    def learned(self) -> bool:
        """Whether the anchor's return is significantly higher than the random policy's."""
        gain = self.anchor - self.random
        return bool(gain.mean() > compute_ci_half_width(gain))

    def truncate(self, episode_count: int) -> "ReferenceReturns":
        return ReferenceReturns(self.random[:episode_count], self.anchor[:episode_count])

    def compute_quality(self, returns: Float[np.ndarray, "*batch episodes"]) -> Float[np.ndarray, "*batch"]:
        """Return (mean(returns) - mean(random)) / (mean(anchor) - mean(random))."""
        return compute_quality(returns.mean(-1), self.random.mean(), self.anchor.mean())

    def compute_quality_half_width(self, returns: Float[np.ndarray, " episodes"]) -> float:
        """Return the quality's 95% half-width by the delta method, which includes the noise of both references."""
        gain = self.anchor - self.random
        residuals = returns - self.random - self.compute_quality(returns) * gain
        return compute_ci_half_width(residuals) / float(gain.mean())


def build_member(
    latent: Float[np.ndarray, " latent"],
    episodes: Episodes,
    reference: ReferenceReturns,
    feature_names: Sequence[str],
    traits: str = "",
) -> Member:
    """Return a member with the statistics of `episodes`, the episodes of `latent` alone."""
    returns = episodes.returns
    return Member(
        latent=latent,
        mean_return=float(returns.mean()),
        margin=compute_ci_half_width(returns),
        quality=float(reference.compute_quality(returns)) if reference.learned else None,
        quality_margin=reference.compute_quality_half_width(returns) if reference.learned else None,
        episodes=len(returns),
        features=dict(zip(feature_names, episodes.features.mean(0).tolist(), strict=True)),
        traits=traits,
        success_rate=None if episodes.successes is None else float(episodes.successes.mean()),
    )
