"""A family's evaluation episodes before feature scaling. They are plain data, so a run can store them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from manyways.evaluation.evaluator import Episodes, Evaluator
from manyways.evaluation.statistics import ReferenceReturns
from manyways.policy.family import Family

_SEED_NAMESPACE = 11  # distinct from the seed namespaces of training, selection, adaptation and tournaments


@dataclass(frozen=True)
class EvaluationEnvInfo:
    """The environment and contexts in which the episodes ran."""

    env: str
    feature_names: list[str]
    fixed_context: dict[str, float]  # the contexts that the user fixed at one value
    episode_contexts: dict[str, list[float]]  # each episode's value of the contexts that vary
    default_time_limit: int | None  # the time limit that was applied, if the environment declares none


class EvaluationData(NamedTuple):
    env_info: EvaluationEnvInfo
    latents: Float[np.ndarray, "latents latent"]  # the sampled, member and reference latents, without duplicates
    episodes: Episodes  # leading axes [latents, episodes]
    sampled_indices: Int[np.ndarray, " sampled"]  # into `latents`
    reference: ReferenceReturns

    def find_latent_index(self, latent: Float[np.ndarray, " latent"]) -> int | None:
        """Return the index of `latent` in `latents`, or None if it was not evaluated."""
        matches = np.flatnonzero((self.latents == latent).all(1))
        return int(matches[0]) if len(matches) else None

    def get_member_indices(self, family: Family) -> dict[str, int]:
        """Return the index in `latents` of each member of `family` that was evaluated."""
        indices = {name: self.find_latent_index(member.latent) for name, member in family.members.items()}
        return {name: index for name, index in indices.items() if index is not None}

    def truncate(self, sampled_count: int, episode_count: int) -> Self:
        """Keep the first `sampled_count` sampled latents and the first `episode_count` episodes of each latent."""
        return self._replace(
            episodes=self.episodes.select(np.s_[:, :episode_count]),
            sampled_indices=self.sampled_indices[:sampled_count],
            reference=self.reference.truncate(episode_count),
        )


def collect_evaluation_data(
    family: Family, evaluator: Evaluator, latents: int, episodes: int, seed: int
) -> EvaluationData:
    """Run `episodes` episodes of each member, of the references and of `latents` sampled latents.

    A finite latent space is enumerated, and `latents` is ignored.
    """
    space = family.latents
    sampled_latents = np.eye(space.size, dtype=np.float32) if space.is_finite else family.sample(latents, seed)
    reference_latent = family.anchor
    if reference_latent is None:
        # Use the best latent instead. It is selected on separate episodes, because selection bias in its return
        # would lower every quality.
        screening = evaluator.evaluate_latents(sampled_latents, math.ceil(episodes / 2), (_SEED_NAMESPACE, seed, 1))
        reference_latent = sampled_latents[screening.returns.mean(1).argmax()]

    member_latents = [member.latent for member in family.members.values()]
    all_latents = np.array([*sampled_latents, *member_latents, reference_latent])
    unique_latents, inverse_indices = np.unique(all_latents, axis=0, return_inverse=True)
    *_, reference_index = inverse_indices
    results = evaluator.evaluate_with_baseline(unique_latents, episodes, (_SEED_NAMESPACE, seed))
    return EvaluationData(
        env_info=_build_env_info(evaluator, episodes, seed),
        latents=unique_latents,
        episodes=results.latents,
        sampled_indices=inverse_indices[: len(sampled_latents)],
        reference=ReferenceReturns(random=results.random.returns, anchor=results.latents.returns[reference_index]),
    )


def _build_env_info(evaluator: Evaluator, episode_count: int, seed: int) -> EvaluationEnvInfo:
    task = evaluator.task
    contexts = task.context_to_dict(evaluator.sample_contexts(episode_count, (_SEED_NAMESPACE, seed)))
    fixed_context = {}
    episode_contexts = {}
    for name, value_range in task.ranges.items():
        if value_range.low < value_range.high:
            episode_contexts[name] = contexts[name].tolist()
        elif name in task.overridden_contexts:
            fixed_context[name] = value_range.low
    return EvaluationEnvInfo(
        env=task.name,
        feature_names=task.feature_names,
        fixed_context=fixed_context,
        episode_contexts=episode_contexts,
        default_time_limit=task.max_steps if task.uses_default_time_limit else None,
    )
