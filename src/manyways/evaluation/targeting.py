"""Finds the member with requested mean features, corrects it by measurement, and measures it again."""

import warnings
from collections.abc import Mapping

import numpy as np

from manyways.core.errors import InputError
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.separation import compute_feature_resolution
from manyways.evaluation.statistics import ReferenceReturns, build_member, compute_ci_half_width
from manyways.evaluation.traits import describe_feature
from manyways.policy.family import Family, Member

_SEED_NAMESPACE = 17


def find_target_member(
    family: Family, evaluator: Evaluator, targets: Mapping[str, float], episode_count: int, seed: int
) -> Member:
    """Return the member for `targets`, with its results on `episode_count` episodes that did not choose it."""
    feature_map = family.get_feature_map()
    latent = feature_map.find_latent(targets)
    feature_names = evaluator.task.feature_names
    if missing := [name for name in targets if name not in feature_names]:
        raise InputError(f"{evaluator.task.name} has no feature {missing[0]!r} to measure; it has {feature_names}.")

    # The map is a smooth fit. Where one latent deviates from it significantly, shift the target the other way.
    measured = evaluator.evaluate_latents(latent[None], episode_count, (_SEED_NAMESPACE, seed, 0)).select(0)
    predicted = feature_map.predict_features(latent)
    corrected_targets = {}
    for name, target in targets.items():
        values = measured.features[:, feature_names.index(name)]
        deviation = float(values.mean()) - predicted[name]
        corrected_targets[name] = target - deviation if abs(deviation) > compute_ci_half_width(values) else target
    latent = feature_map.find_nearest_latent(corrected_targets)

    latents = np.stack([latent, feature_map.model.space.anchor])
    results = evaluator.evaluate_with_baseline(latents, episode_count, (_SEED_NAMESPACE, seed, 1))
    episodes, anchor_episodes = (results.latents.select(row) for row in range(len(latents)))
    reference = ReferenceReturns(random=results.random.returns, anchor=anchor_episodes.returns)
    resolution = compute_feature_resolution([results.latents], results.random)
    traits = [
        describe_feature(
            episodes.features, anchor_episodes.features, feature_names.index(name), feature_names, resolution
        )
        for name in targets
    ]
    member = build_member(latent, episodes, reference, feature_names, "; ".join(traits))
    floor = feature_map.model.floor
    if member.quality is not None and member.quality < floor:
        warnings.warn(
            f"The member's measured quality of {member.quality:.2f} is under the floor of {floor:g}. "
            "Request values nearer the middle of the ranges.",
            stacklevel=2,
        )
    return member
