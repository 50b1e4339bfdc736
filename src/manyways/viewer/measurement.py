"""Measures a latent that was chosen in the viewer, so that it can be stored as a member."""

import numpy as np
from jaxtyping import Float

from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.separation import compute_feature_resolution
from manyways.evaluation.statistics import ReferenceReturns, build_member
from manyways.evaluation.traits import describe_traits
from manyways.policy.family import Family, Member

_SEED_NAMESPACE = 29


def measure_latent(
    family: Family, evaluator: Evaluator, latent: Float[np.ndarray, " latent"], episode_count: int, seed: int
) -> Member:
    """Return a member with the results of `latent`. It has no quality if there is no reference latent."""
    feature_names = evaluator.task.feature_names
    reference_latent = _get_reference_latent(family)
    latents = np.stack([latent] if reference_latent is None else [latent, reference_latent])
    results = evaluator.evaluate_with_baseline(latents, episode_count, (_SEED_NAMESPACE, seed))
    episodes = results.latents.select(0)
    random_returns = results.random.returns
    if reference_latent is None:
        return build_member(latent, episodes, ReferenceReturns(random_returns, random_returns), feature_names)
    baseline = results.latents.select(1)
    resolution = compute_feature_resolution([results.latents], results.random)
    traits = describe_traits(episodes.features, baseline.features, feature_names, resolution, family.anchor is not None)
    return build_member(latent, episodes, ReferenceReturns(random_returns, baseline.returns), feature_names, traits)


def _get_reference_latent(family: Family) -> Float[np.ndarray, " latent"] | None:
    """Return the anchor, or else the member with the highest measured return."""
    if family.anchor is not None:
        return family.anchor
    returns = {name: member.mean_return for name, member in family.members.items() if member.mean_return is not None}
    return family.latent(max(returns, key=returns.__getitem__)) if returns else None
