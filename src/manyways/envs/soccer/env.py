"""Markov Soccer as an `Env`: self-play, or one learner against a bot."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped, UInt8
from pydantic import Field, field_validator

from manyways.core.config_base import Settings
from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.core.errors import make_unknown_name_error
from manyways.envs.soccer import observation, rendering, rules
from manyways.envs.soccer.bots import BOTS
from manyways.envs.soccer.rules import A, B, State

_SELF_PLAY = "self"


class Soccer(Settings, Env):
    """The two-player game of Derek and Isola (NeurIPS 2021). Against a bot, the only agent is player B."""

    opponent: str = _SELF_PLAY
    draw_probability: float = Field(default=0.05, ge=0, le=1)
    max_steps: int = Field(default=200, ge=1, le=10**9)

    @field_validator("opponent")
    @classmethod
    def _check_opponent(cls, name: str) -> str:
        if name != _SELF_PLAY and name not in BOTS:
            raise make_unknown_name_error("opponent", name, [_SELF_PLAY, *BOTS])
        return name

    @functools.cached_property
    def spec(self) -> Spec:
        self_play = self.opponent == _SELF_PLAY
        return Spec(
            observation_space=Box(-1.0, 1.0, (observation.SIZE,), np.float32),
            action_space=Discrete(rules.NUM_MOVES),
            agents=2 if self_play else 1,
            max_steps=self.max_steps,
            features=observation.FEATURES,
            rewards="zero-sum" if self_play else "individual",
            noise=2 if self_play else 3,  # move order, ending in a tie, the bot's action
            fps=4.0,
        )

    def reset(self, key: PRNGKeyArray, context: Context) -> State:
        state = rules.make_initial_state(jax.random.uniform(key, (5,)))
        if self.opponent in BOTS and (start := BOTS[self.opponent].start):
            x, y, ball = start
            return State(state.x.at[A].set(x), state.y.at[A].set(y), jnp.int32(ball))
        return state

    def view(self, state: State) -> View:
        return View(self._select_agent_rows(observation.compute_observations(state)), jnp.ones(self.spec.agents, bool))

    def step(
        self, state: State, action: Int[Array, " agents"], noise: Float[Array, " noise"], context: Context
    ) -> tuple[State, Outcome]:
        if self.opponent in BOTS:
            moves = jnp.stack([BOTS[self.opponent].act(state, noise[2]), action[0]])
        else:
            moves = observation.to_pitch_frame(action)
        next_state, reward = rules.apply_moves(state, moves, first_player=(noise[0] >= 0.5).astype(jnp.int32))
        terminated = (reward != 0) | (noise[1] < self.draw_probability)
        features = observation.compute_features(state, next_state)
        return next_state, Outcome(
            self._select_agent_rows(reward), self._select_agent_rows(terminated), self._select_agent_rows(features)
        )

    def draw(self, state: State, context: Context) -> UInt8[np.ndarray, "height width 3"]:
        return rendering.render_frame(state)

    def _select_agent_rows(self, per_player: Shaped[Array, "2 ..."]) -> Shaped[Array, "agents ..."]:
        """Drop player A's row when a bot controls it."""
        return per_player[B:] if self.opponent in BOTS else per_player


PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "soccer": ("Two-player Markov Soccer, for self-play.", {}),
    **{
        f"soccer/{name}": (f"Markov Soccer against a bot that {bot.description}.", {"opponent": name})
        for name, bot in BOTS.items()
    },
}
