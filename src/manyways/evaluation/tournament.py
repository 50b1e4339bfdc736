"""The round-robin tournament of the ADAP supplement, section 1.4."""

import itertools
from dataclasses import dataclass

import numpy as np

from manyways.core.transition import PolicyAssignment
from manyways.evaluation.evaluator import Evaluator, Seed

_SEED_NAMESPACE = 14
_SEARCH_GAMES = 200  # per candidate latent, in each best-response search
_NUM_AGENTS = 2


@dataclass(frozen=True)
class Tournament:
    """The result of `manyways.tournament`. Entry [i][j] is the mean return per game of family i against family j."""

    games: int
    one_way: list[list[float]]  # S(G1, G2)
    scores: list[list[float]]  # (S(G1, G2) - S(G2, G1)) / 2
    totals: list[float]  # each family's mean of `scores` over its opponents


def compute_one_way_score(
    evaluator: Evaluator, policy_index: int, opponent_index: int, games: int, latents: int, seed: int
) -> float:
    """Return S(policy, opponent), the policy's mean return over `games` games after two best-response searches.

    The opponent selects the best of `latents` sampled latents against the policy's whole family. The policy then
    selects its best latent against that one.
    """
    pair_seed = (_SEED_NAMESPACE, seed, policy_index, opponent_index)

    def find_best_response(index: int, opponents: PolicyAssignment, search_seed: Seed) -> PolicyAssignment:
        space = evaluator.policies[index].spec.latents
        sampled_latents = space.sample(latents, np.random.default_rng([*pair_seed, index]))
        candidates = evaluator.assign_policy(index, np.unique(sampled_latents, axis=0))
        returns = evaluator.evaluate_assignments(candidates, _SEARCH_GAMES, search_seed, opponents).returns
        return candidates.select(returns.mean(1).argmax())

    population = evaluator.sample_population(_SEARCH_GAMES, pair_seed, policy_index)
    opponent = find_best_response(opponent_index, population, (*pair_seed, 0))
    response = find_best_response(policy_index, opponent.broadcast_to((_SEARCH_GAMES, _NUM_AGENTS)), (*pair_seed, 1))
    opponents = opponent.broadcast_to((games, _NUM_AGENTS))
    episodes = evaluator.evaluate_assignments(response.select(None), games, (*pair_seed, 2), opponents)
    return float(episodes.returns.mean())


def run_round_robin(evaluator: Evaluator, games: int, latents: int, seed: int) -> Tournament:
    """Compute the one-way score of every ordered pair of `evaluator.policies`."""
    policy_count = len(evaluator.policies)
    one_way = np.zeros((policy_count, policy_count))
    for first, second in itertools.permutations(range(policy_count), 2):
        one_way[first, second] = compute_one_way_score(evaluator, first, second, games, latents, seed)
    scores = (one_way - one_way.T) / 2
    totals = scores.sum(1) / (policy_count - 1)
    return Tournament(games, one_way.tolist(), scores.tolist(), totals.tolist())
