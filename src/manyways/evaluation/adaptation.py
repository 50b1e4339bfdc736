"""Latent search in a simulator, and evaluation of the best latent on held-out episodes."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.statistics import ReferenceReturns, build_member, compute_ci_half_width
from manyways.latent_search.search import Search
from manyways.policy.family import Family, Member

_SEED_NAMESPACE = 13


@dataclass(frozen=True)
class Adaptation:
    """The result of `manyways.adapt`. All returns are means over held-out episodes."""

    env: str
    trials: int
    winner: Member  # the best latent found
    typical_return: float  # of a randomly sampled latent
    typical_margin: float  # half-width of the 95% confidence interval of `typical_return`
    anchor_return: float | None
    random_return: float

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"winner": self.winner.as_json()}


def run_search(search: Search, evaluator: Evaluator, trial_episodes: int, seed: int) -> None:
    """Run all trials of `search`. A trial's score is the mean return of `trial_episodes` episodes."""
    for trial_index in range(search.budget):
        latent = search.ask()
        episodes = evaluator.evaluate_latents(latent[None], trial_episodes, (_SEED_NAMESPACE, seed, trial_index))
        search.tell(latent, episodes.returns.mean())


def evaluate_search_result(
    family: Family, search: Search, evaluator: Evaluator, episodes: int, seed: int
) -> Adaptation:
    """Evaluate `search.best` and its baselines on `episodes` episodes that the search did not use."""
    held_out_seed = (_SEED_NAMESPACE, seed)
    task = evaluator.task
    best_latent = np.array(search.best)
    groups = {"best": evaluator.assign_policy(0, best_latent[None])}
    if family.anchor is not None:
        groups["anchor"] = evaluator.assign_policy(0, family.anchor[None])
    groups["random"] = evaluator.assign_random_policy()
    results = {
        name: group.select(0) for name, group in evaluator.evaluate_groups(groups, episodes, held_out_seed).items()
    }

    # One assignment with a different latent in each episode.
    sampled = evaluator.assign_policy(0, family.sample(episodes, seed)[None])
    (sampled_returns,) = evaluator.evaluate_assignments(sampled, episodes, held_out_seed).returns

    random_returns = results["random"].returns
    # Without an anchor the two references are equal, so the best latent's quality is None.
    anchor_returns = random_returns if family.anchor is None else results["anchor"].returns
    reference = ReferenceReturns(random_returns, anchor_returns)
    return Adaptation(
        env=task.name,
        trials=len(search.history),
        winner=build_member(best_latent, results["best"], reference, task.feature_names, f"found for {task.name}"),
        typical_return=float(sampled_returns.mean()),
        typical_margin=compute_ci_half_width(sampled_returns),
        anchor_return=None if family.anchor is None else float(anchor_returns.mean()),
        random_return=float(random_returns.mean()),
    )
