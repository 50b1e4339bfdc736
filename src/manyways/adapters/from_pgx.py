"""pgx games as an `Env`. The library is recognized by duck typing, and never imported."""

import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, PyTree, UInt8, UInt32

from manyways.adapters.board_rendering import is_two_plane_board, render_board
from manyways.adapters.features import FeatureReader
from manyways.adapters.third_party_base import PLACEHOLDER_KEY, AdapterState, AdapterStep, ThirdPartyJaxEnv
from manyways.core.env import Context, Spec, View

_MOVES_PER_SECOND = 2


def is_pgx_env(env: object) -> bool:
    return all(hasattr(env, name) for name in ("num_players", "init", "step")) and not hasattr(env, "reset")


class PgxAdapter(ThirdPartyJaxEnv):
    """Agent slot i is the player with id i. pgx decides at random which of them moves first."""

    def __init__(self, env: Any) -> None:
        self.env = env
        state = jax.eval_shape(env.init, PLACEHOLDER_KEY)
        low, high = (0, 1) if state.observation.dtype == bool else (-np.inf, np.inf)
        spec = Spec(
            spaces.Box(low, high, state.observation.shape, np.float32),
            spaces.Discrete(state.legal_action_mask.size),
            agents=env.num_players,
            masked=True,
            fps=_MOVES_PER_SECOND,
            turn_based=env.num_players > 1,
        )
        super().__init__(spec, FeatureReader(None))

    def reset_wrapped(self, key: UInt32[Array, " 2"], context: Context) -> tuple[PyTree, PyTree]:
        state = self.env.init(key)
        no_obs = jnp.zeros((self.spec.agents, *state.observation.shape), jnp.float32)
        return state, self._observe_players(state, no_obs)

    def view(self, state: AdapterState) -> View:
        mask = jnp.tile(state.env_state.legal_action_mask.reshape(1, -1), (self.spec.agents, 1))
        acting = jnp.arange(self.spec.agents) == state.env_state.current_player if self.spec.turn_based else None
        return View(state.obs, state.alive, mask.astype(bool), acting)

    def step_wrapped(
        self, key: UInt32[Array, " 2"], state: AdapterState, action: PyTree, context: Context
    ) -> AdapterStep:
        next_state = self.env.step(state.env_state, action[state.env_state.current_player], key)
        terminated = jnp.full(self.spec.agents, next_state.terminated)
        truncated = jnp.full(self.spec.agents, next_state.truncated) & ~terminated
        obs = self._observe_players(next_state, state.obs)
        return AdapterStep(next_state, obs, next_state.rewards, terminated, truncated, {})

    def draw(self, state: AdapterState, context: Context) -> UInt8[np.ndarray, "height width 3"] | None:
        """pgx renders only SVG, so the board is drawn from the observation of player 0."""
        planes = np.asarray(state.obs[0])
        is_go = str(getattr(self.env, "id", "")).startswith("go_")  # its further planes are earlier positions
        return render_board(planes) if is_go or is_two_plane_board(planes.shape) else None

    def _observe_players(self, state: Any, previous: Float[Array, "agents ..."]) -> Float[Array, "agents ..."]:
        """Return each player's observation. Without `observe(state, player_id)`, a waiting one keeps `previous`."""
        if not hasattr(self.env, "observe") or len(inspect.signature(self.env.observe).parameters) < 2:
            return previous.at[state.current_player].set(state.observation.astype(jnp.float32))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pgx deprecates `player_id`
            observations = [self.env.observe(state, jnp.int32(player)) for player in range(self.spec.agents)]
        return jnp.stack(observations).astype(jnp.float32)
