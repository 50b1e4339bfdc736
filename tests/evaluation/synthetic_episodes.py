"""An evaluator whose episodes come from formulas, so that the true quality and features of each latent are known."""

from types import SimpleNamespace

import numpy as np

from manyways.core.transition import PolicyAssignment
from manyways.evaluation.evaluator import Episodes, Evaluator
from manyways.evaluation.selection import SelectionRequest, select_members
from manyways.evaluation.selection_budget import SelectionBudget
from manyways.policy.multi_policy import RANDOM_POLICY_INDEX


class SyntheticEvaluator(Evaluator):
    """A latent's mean return is `get_quality(latent)`, and the random policy's is 0.

    Args:
        has_failures: each return is 1 or 0, instead of normal with `return_std`.
        feature_std: between episodes. Each feature's standard deviation within an episode is `step_std`.
    """

    batch_size = 32
    on_chunk = None

    def __init__(
        self,
        space,
        get_quality=lambda latents: np.ones(len(latents)),
        get_features=lambda latents: 10 * latents,
        return_std=0.0,
        has_failures=False,
        feature_std=1.0,
        step_std=1.0,
        episode_length=300,
    ):
        self.space = space
        self.get_quality = get_quality
        self.get_features = get_features
        self.return_std = return_std
        self.has_failures = has_failures
        self.feature_std = feature_std
        self.step_std = step_std
        self.episode_length = episode_length
        self.episode_count = 0
        self.multi_policy = SimpleNamespace(policies=[SimpleNamespace(spec=SimpleNamespace(latents=space))])
        feature_count = get_features(np.zeros((1, space.size))).shape[1]
        self.task = SimpleNamespace(
            feature_names=[f"x{index}" for index in range(feature_count)],
            spec=SimpleNamespace(agents=1, latents_per_env=1),
            env_factory=SimpleNamespace(is_jittable=False),
        )

    def assign_policy(self, policy_index, latents):
        if policy_index == RANDOM_POLICY_INDEX:
            latents = np.zeros((*latents.shape[:-1], self.space.size))
        return PolicyAssignment.from_latents(latents, policy_index)

    def evaluate_from_starts(self, assignments, start_indices, start_count, seed, opponents=None, noise_seed=None):
        rng = np.random.default_rng([*(noise_seed or seed), len(start_indices)])
        count = len(start_indices)
        self.episode_count += count
        if self.on_chunk:
            self.on_chunk(SimpleNamespace(alive=np.ones((self.episode_length, count), bool)))
        quality = np.where(assignments.policy_index == RANDOM_POLICY_INDEX, 0, self.get_quality(assignments.latent))
        returns = rng.random(count) < quality if self.has_failures else rng.normal(quality, self.return_std)
        features = rng.normal(self.get_features(assignments.latent), self.feature_std)
        lengths = np.full(count, float(self.episode_length))
        return Episodes(returns.astype(float), lengths, features, features**2 + self.step_std**2)


def make_family(space, members=(), **summary):
    config = {"quality": 0.9, "offer": 6, "seed": 0, "learner": "ppo", "features": []}
    return SimpleNamespace(
        latents=space, anchor=space.anchor, members=dict(members), summary=summary, config=config, feature_map=None
    )


def select_synthetic(evaluator, family=None, episodes=2000, count=6, floor=0.9, **request):
    family = family or make_family(evaluator.space)
    retained = {name: member for name, member in family.members.items() if member.kept}
    budget = SelectionBudget.on_demand(family, evaluator.task, episodes)
    return select_members(family, evaluator, SelectionRequest(count, floor, retained=retained, **request), budget)
