"""Small turn-based games: one with the AEC API, and the same rules with the pgx API."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium import spaces

MOVE_COUNT = 3
MAX_LENGTH = 9


class Script(NamedTuple):
    """One game. It is random, so that players move twice in a row, are rewarded while they wait, or never move."""

    players: np.ndarray  # who makes each move
    rewards: np.ndarray  # [move, player], multiplied by 1 + the action
    illegal_actions: np.ndarray
    length: int


def sample_script(rng, player_count):
    return Script(
        players=rng.integers(player_count, size=MAX_LENGTH + 1),
        rewards=rng.integers(-3, 4, (MAX_LENGTH + 1, player_count)).astype(np.float32),
        illegal_actions=rng.integers(MOVE_COUNT, size=MAX_LENGTH + 1),
        length=rng.integers(1, MAX_LENGTH + 1),
    )


@cache
def sample_scripts(player_count, count=32):
    rng = np.random.default_rng(0)
    return [sample_script(rng, player_count) for _ in range(count)]


class ScriptedAecGame(pettingzoo.AECEnv):
    """An observation is (script index, moves played, observer). The info after a move has its action as "move"."""

    def __init__(self, player_count=2):
        self.metadata = {"name": "scripted"}
        self.possible_agents = [f"player_{index}" for index in range(player_count)]
        self.scripts = sample_scripts(player_count)
        self._observation_space = spaces.Box(0, 100, (3,))
        self._action_space = spaces.Discrete(MOVE_COUNT)

    def observation_space(self, agent):
        return self._observation_space

    def action_space(self, agent):
        return self._action_space

    def reset(self, seed=None, options=None):
        self.script_index = np.random.default_rng(seed).integers(len(self.scripts))
        self.script = self.scripts[self.script_index]
        self.move_index = 0
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.pass_turn()

    def observe(self, agent):
        return np.float32([self.script_index, self.move_index, self.possible_agents.index(agent)])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        assert action != self.script.illegal_actions[self.move_index], "illegal move"
        self._cumulative_rewards[agent] = 0.0
        rewards = self.script.rewards[self.move_index] * (1 + int(action))
        self.rewards = dict(zip(self.agents, rewards.tolist(), strict=True))
        self._accumulate_rewards()
        self.move_index += 1
        self.terminations = dict.fromkeys(self.agents, bool(self.move_index == self.script.length))
        self.pass_turn()
        self.infos[agent]["move"] = action

    def pass_turn(self):
        self.agent_selection = self.possible_agents[self.script.players[self.move_index]]
        mask = np.int8(np.arange(MOVE_COUNT) != self.script.illegal_actions[self.move_index])
        self.infos = {agent: {"action_mask": mask} for agent in self.agents}


class PgxState(NamedTuple):
    script_index: jax.Array
    move_index: jax.Array
    current_player: jax.Array
    observation: jax.Array
    legal_action_mask: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class ScriptedPgxGame:
    def __init__(self, player_count=2):
        self.num_players = player_count
        self.scripts = jax.tree.map(lambda *fields: jnp.array(np.array(fields)), *sample_scripts(player_count))

    def init(self, key):
        script_index = jax.random.randint(key, (), 0, len(self.scripts.length))
        return self._make_state(script_index, jnp.int32(0), jnp.zeros(self.num_players))

    def step(self, state, action, key=None):
        rewards = self.scripts.rewards[state.script_index, state.move_index] * (1 + action)
        return self._make_state(state.script_index, state.move_index + 1, rewards)

    def observe(self, state, player_id):
        return jnp.array([state.script_index, state.move_index, player_id], jnp.float32)

    def _make_state(self, script_index, move_index, rewards):
        player = self.scripts.players[script_index, move_index]
        return PgxState(
            script_index=script_index,
            move_index=move_index,
            current_player=player,
            observation=jnp.array([script_index, move_index, player], jnp.float32),
            legal_action_mask=jnp.arange(MOVE_COUNT) != self.scripts.illegal_actions[script_index, move_index],
            rewards=rewards,
            terminated=move_index >= self.scripts.length[script_index],
            truncated=jnp.bool_(False),
        )


def get_move_feature(obs, action, info):
    return {"move": action}
