"""Self-play against a pool: the games of each rollout, and the win rate and rating that follow from them."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from manyways.core.transition import TRAINED_POLICY_INDEX, BehaviorPolicy, Transition
from manyways.evaluation.ratings import compute_game_scores, compute_return_margins, fit_rating, rate_score
from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.policy import Policy
from manyways.policy.pool_policy import PoolLayout, PoolPolicy
from manyways.training.snapshot_pool import SnapshotPool

# The learner's totals of games, wins, score and return, against each kind of opponent. The rows are the current
# latents, the random policy, and then the snapshots.
GameTotals = Float[AnyArray, "opponents 4"]
_GAMES, _WINS, _SCORE, _RETURN = range(4)
_CURRENT_ROW, _RANDOM_ROW, _FIRST_SNAPSHOT_ROW = range(3)
_TOTALS_DECAY = 0.9  # in each iteration


def add_opponents(layout: PoolLayout | None, policy: BehaviorPolicy, opponents: Policy | None) -> BehaviorPolicy:
    """Return the policy of all agents. `layout` and `opponents` are None in a run without a pool."""
    return policy if layout is None or opponents is None else PoolPolicy(policy, opponents, layout)


def split_rollout(layout: PoolLayout | None, rollout: Transition) -> tuple[Transition, GameTotals | None]:
    """Return `rollout` without the slots of frozen opponents, and the totals of the games that ended in it."""
    if layout is None:
        return rollout, None
    trained_rollout = jax.tree.map(lambda field: field[:, layout.trained_slots], rollout)
    return trained_rollout, _count_games(layout, rollout)


def _count_games(layout: PoolLayout, rollout: Transition) -> Float[Array, "opponents 4"]:
    shape = (-1, layout.num_envs, layout.num_agents)
    returns = rollout.earned.reshape(shape)
    if rollout.opponent_return is None:
        margins = compute_return_margins(returns)
    else:  # in a turn-based game, the rows of different agents are not simultaneous
        margins = returns - rollout.opponent_return.reshape(shape)
    scores = compute_game_scores(margins)
    is_counted = rollout.ended.reshape(shape) & (layout.policy_index == TRAINED_POLICY_INDEX)[None]
    values = jnp.stack([jnp.ones_like(returns), scores == 1, scores, returns], -1)
    env_totals = jnp.where(is_counted[..., None], values, 0).sum((0, 2))
    current_totals, pool_totals = jnp.split(env_totals, [layout.first_pool_env])
    group_totals = pool_totals.reshape(layout.num_groups, layout.group_size, -1).sum(1)
    return jnp.concatenate([current_totals.sum(0, keepdims=True), group_totals])


@stored_keys("totals", "snapshot_ratings", "rating")
class SelfPlayResults(NamedTuple):
    """The random policy has the rating 0, and a snapshot keeps the rating that the learner had when it was taken."""

    totals: Float[np.ndarray, "opponents 4"]  # of recent games, with a row for each entry of the pool
    snapshot_ratings: Float[np.ndarray, " entries"]
    rating: Float[np.ndarray, ""]

    @classmethod
    def initialize(cls, pool_size: int) -> Self:
        totals = np.zeros((_FIRST_SNAPSHOT_ROW + pool_size, 4), np.float32)
        return cls(totals, np.zeros(pool_size, np.float32), np.zeros((), np.float32))

    def add_snapshot(self, index: int) -> "SelfPlayResults":
        totals = self.totals.copy()
        totals[_FIRST_SNAPSHOT_ROW + index] = 0
        snapshot_ratings = self.snapshot_ratings.copy()
        snapshot_ratings[index] = self.rating
        return SelfPlayResults(totals, snapshot_ratings, self.rating)

    def add_games(
        self, new_totals: GameTotals, pool: SnapshotPool, opponent_indices: Int[np.ndarray, " groups"]
    ) -> "SelfPlayResults":
        """Add the totals of one rollout, in which the entries `opponent_indices` of `pool` played."""
        totals = _TOTALS_DECAY * self.totals
        np.add.at(totals, [_CURRENT_ROW, _RANDOM_ROW, *(_FIRST_SNAPSHOT_ROW + opponent_indices)], new_totals)
        rated_indices = pool.used_indices
        rated_totals = totals[[_RANDOM_ROW, *(_FIRST_SNAPSHOT_ROW + rated_indices)]]
        # With more than two players, the score among equals need not be 1/2.
        equal_strength_rating = rate_score(*totals[_CURRENT_ROW, [_GAMES, _SCORE]])
        opponent_ratings = np.append(0, self.snapshot_ratings[rated_indices]) - equal_strength_rating
        rating = fit_rating(opponent_ratings, rated_totals[:, _GAMES], rated_totals[:, _SCORE], float(self.rating))
        return SelfPlayResults(totals, self.snapshot_ratings, np.array(rating, np.float32))

    def compute_metrics(self) -> dict[str, float]:
        """Return the win rate against the random policy and the rating, once such a game has ended."""
        games, wins = self.totals[_RANDOM_ROW, [_GAMES, _WINS]]
        return {"win_rate": float(wins / games), "rating": float(self.rating)} if games else {}

    def compute_return_offset(self) -> float:
        """Return by how much the games against frozen opponents raise the mean training return."""
        current_totals = self.totals[_CURRENT_ROW]
        if not current_totals[_GAMES]:
            return 0.0
        all_totals = self.totals.sum(0)
        return float(all_totals[_RETURN] / all_totals[_GAMES] - current_totals[_RETURN] / current_totals[_GAMES])


class SelfPlay:
    """The results and the current opponents of a run whose own snapshots control some of its agents."""

    def __init__(self, layout: PoolLayout, pool_size: int) -> None:
        self.layout = layout
        self.results = SelfPlayResults.initialize(pool_size)
        self.opponents: Policy | None = None  # stacked, for `PoolPolicy`
        self._opponent_indices = np.zeros(layout.num_groups - 1, int)

    def choose_opponents(self, pool: SnapshotPool, seed: np.uint32) -> None:
        self._opponent_indices = pool.sample_indices(self.layout.num_groups - 1, np.random.default_rng(seed))
        self.opponents = jax.device_put(pool.get_policies(self._opponent_indices))

    def record_games(self, new_totals: GameTotals, pool: SnapshotPool) -> dict[str, float]:
        """Add the totals of one rollout to the results, and return their metrics."""
        self.results = self.results.add_games(np.asarray(new_totals), pool, self._opponent_indices)
        return self.results.compute_metrics()
