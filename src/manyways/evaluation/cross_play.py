"""The games among the members of a competitive game's family, and against the random policy."""

import numpy as np
from jaxtyping import Float, Int

from manyways.core.transition import PolicyAssignment
from manyways.evaluation.evaluator import Evaluator, get_episode_budget
from manyways.evaluation.ratings import compute_game_scores, compute_return_margins, rate_score
from manyways.policy.family import Family
from manyways.storage.headers import CrossPlay

_SEED = (23,)  # distinct from the seed namespaces of the other evaluations
_MAX_MEMBERS = 12
_MIN_GAMES = 8  # for each ordered pair; a smaller table is skipped
_MAX_GAMES = 256
_EPISODE_BUDGET_FRACTION = 0.5
_TRAINING_STEP_FRACTION = 0.05  # on a Python environment


def update_cross_play(family: Family, evaluator: Evaluator) -> None:
    """Store the cross-play table of the family's members in its summary, if its game is competitive.

    `evaluator` has the family's policy, and the environment of training.
    """
    spec = evaluator.task.spec
    is_competitive = spec.agents > 1 and (spec.rewards == "zero-sum" or "rating" in family.summary)
    latents = np.array([member.latent for member in family.members.values()][:_MAX_MEMBERS])
    if not is_competitive or not len(latents):
        return
    games = _count_affordable_games(family, evaluator, pair_count=len(latents) * (len(latents) + 1) + 1)
    if games >= _MIN_GAMES:
        family.summary["cross_play"] = measure_cross_play(evaluator, latents, games, family.summary.get("rating"))


def measure_cross_play(
    evaluator: Evaluator, latents: Float[np.ndarray, "members latent"], games: int, family_rating: float | None
) -> CrossPlay:
    """Play each latent against every other, against the random policy, and against sampled latents.

    A latent's rating is `family_rating`, which is that of sampled latents, plus what its score against them implies.
    """
    member_count = len(latents)
    num_agents = evaluator.task.spec.agents
    fixed_players = PolicyAssignment.concatenate(
        [evaluator.assign_policy(0, latents), evaluator.assign_random_policy()]
    )
    players = PolicyAssignment.concatenate(
        [
            fixed_players.reshape(-1, 1, 1).broadcast_to((member_count + 1, games, num_agents)),
            evaluator.sample_population(games, _SEED).select(None),
        ]
    )
    random_index, sampled_index = member_count, member_count + 1
    is_played = ~np.eye(member_count + 2, dtype=bool)
    is_played[random_index:] = False
    # With more than two players, the score among equals need not be 1/2.
    is_played[sampled_index, sampled_index] = num_agents > 2
    game_scores = np.full((*is_played.shape, games), 0.5)
    game_scores[is_played] = _play_pairs(evaluator, players, *np.nonzero(is_played))

    scores = game_scores[:member_count, :member_count].mean(-1)
    if num_agents == 2:  # both orders of a pair are the same matchup
        scores = (scores + 1 - scores.T) / 2
    *differences, _, sampled_difference = (rate_score(games, total) for total in game_scores[:, sampled_index].sum(-1))
    return CrossPlay(
        latents=latents.tolist(),
        games=games,
        scores=[
            [None if row == column else float(scores[row, column]) for column in range(member_count)]
            for row in range(member_count)
        ],
        win_rates=(game_scores[:member_count, random_index] == 1).mean(-1).tolist(),
        ratings=None
        if family_rating is None
        else [family_rating + difference - sampled_difference for difference in differences],
    )


def get_cross_play_indices(family: Family) -> dict[str, int]:
    """Return the index in the stored cross-play table of each member that it covers."""
    table = family.summary.get("cross_play")
    latents = table["latents"] if table else []
    member_latents = {name: member.latent.tolist() for name, member in family.members.items()}
    return {name: latents.index(latent) for name, latent in member_latents.items() if latent in latents}


def _play_pairs(
    evaluator: Evaluator,
    players: PolicyAssignment,
    player_indices: Int[np.ndarray, " pairs"],
    opponent_indices: Int[np.ndarray, " pairs"],
) -> Float[np.ndarray, "pairs games"]:
    """Return each game's score for the player, which is each agent in turn. `players` is [players, games, agents]."""
    _, games, num_agents = players.shape
    is_player_seat = np.arange(games)[:, None] % num_agents == np.arange(num_agents)
    assignments = players.select(opponent_indices).replace_where(is_player_seat, players.select(player_indices))
    returns = evaluator.run_episodes(assignments.reshape(-1, num_agents), games, _SEED).returns
    margins = compute_return_margins(returns.reshape(assignments.shape))
    return np.asarray(compute_game_scores(margins[:, is_player_seat]))


def _count_affordable_games(family: Family, evaluator: Evaluator, pair_count: int) -> int:
    """Return the games for each pair, as a multiple of the number of agents."""
    task = evaluator.task
    episode_length = max(family.summary.get("episode_length", task.max_steps), 1)
    episode_count = _EPISODE_BUDGET_FRACTION * get_episode_budget(task, episode_length)
    if not task.env_factory.is_jittable:
        training_episodes = family.summary.get("steps", 0) / (episode_length * task.spec.agents)
        episode_count = min(episode_count, _TRAINING_STEP_FRACTION * training_episodes)
    games = min(int(episode_count / pair_count), _MAX_GAMES)
    return games - games % task.spec.agents
