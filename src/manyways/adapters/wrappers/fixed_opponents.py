"""PettingZoo environments in which a fixed policy controls some agents, and a learner sees only the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pettingzoo

from manyways.adapters.aec_protocol import get_selected_agent, list_playing_agents, remove_ended_agent
from manyways.adapters.result_validation import STEP_FIELDS, call_reset, unpack_result
from manyways.adapters.sync_vector_env import close_env, get_metadata
from manyways.adapters.wrappers.agent_selection import select_agents
from manyways.adapters.wrappers.opponent_policy import OpponentPolicy, Opponents
from manyways.core.errors import InputError

_MAX_CONSECUTIVE_MOVES = 10_000


class _OpponentsWrapper:
    """Exposes the agents whose names match `agents`. `others` controls the remaining ones: see `OpponentPolicy`."""

    def __init__(self, env: Any, agents: str, others: Opponents, members: tuple[Any, ...] = ()) -> None:
        self.env = env
        self.metadata = dict(get_metadata(env))
        self._opponents = OpponentPolicy(env, others, members)
        self.possible_agents = select_agents(env.possible_agents, agents, has_opponents=bool(others))
        self.agents: list[Any] = []

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def render_mode(self) -> str | None:
        return getattr(self.unwrapped, "render_mode", None)

    def observation_space(self, agent: Any) -> Any:
        return self.env.observation_space(agent)

    def action_space(self, agent: Any) -> Any:
        return self.env.action_space(agent)

    def set_opponent_context(self, context: Mapping[str, float]) -> None:
        """Receive the contexts of the next episode, which an opponent family may observe."""
        self._opponents.context = context

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        close_env(self.env)


class FixedOpponentsWrapper(_OpponentsWrapper, pettingzoo.ParallelEnv):
    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._opponents.begin_episode(seed)
        return self._record_and_filter(call_reset(self.env, seed=seed, options=options))

    def step(self, actions: dict) -> Any:
        live_agents = self.env.agents
        self._opponents.remove_ended_agents(live_agents)
        # Some environments depend on the order of the actions, so it follows `env.agents`.
        all_actions = {
            agent: actions[agent] if agent in self.possible_agents else self._select_opponent_action(agent)
            for agent in live_agents
        }
        return self._record_and_filter(unpack_result(self.env.step(all_actions), "step", STEP_FIELDS))

    def _record_and_filter(self, result: Sequence[Any]) -> tuple[dict, ...]:
        """Keep the observations and infos of a reset or step for the opponents, and remove them from `result`."""
        self._observations, *_, self._infos = result
        self.agents = [agent for agent in self.env.agents if agent in self.possible_agents]
        return tuple({agent: field[agent] for agent in self.possible_agents if agent in field} for field in result)

    def _select_opponent_action(self, agent: Any) -> Any:
        return self._opponents.select_action(agent, self._observations[agent], self._infos.get(agent, {}))


class AecOpponentsWrapper(_OpponentsWrapper, pettingzoo.AECEnv):
    """`reset` and `step` also play the opponents' moves that follow, and `rewards` is the sum over all those moves."""

    _consecutive_move_count = 0  # by one side, across episodes

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self._opponents.begin_episode(seed)
        self.env.reset(seed=seed, options=options)
        self.agents = [agent for agent in self.env.agents if agent in self.possible_agents]
        self._cumulative_rewards: dict[Any, float] = {}
        self._is_opponents_turn: bool | None = None
        self._play_until_next_turn(self.env.rewards, {})

    def observe(self, agent: Any) -> Any:
        return self.env.observe(agent)

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self._is_over:  # `env` keeps its final state, which can still be observed and rendered
            self._was_dead_step(action)
        elif self.terminations[agent] or self.truncations[agent]:
            remove_ended_agent(self.env)
            self.agents.remove(agent)
            self._play_until_next_turn({}, {})
        else:
            self._cumulative_rewards[agent] = 0
            self._play_move(agent, action)
            self._play_until_next_turn(self.env.rewards, {agent: dict(self.env.infos.get(agent, {}))})

    def _play_until_next_turn(self, first_rewards: Mapping[Any, float], first_infos: Mapping[Any, dict]) -> None:
        env = self.env
        rewards = defaultdict(float, first_rewards)
        while self._has_playing_agents() and (agent := get_selected_agent(env)) not in self.possible_agents:
            if agent not in list_playing_agents(env):
                remove_ended_agent(env)
                self._opponents.remove_ended_agents(env.agents)
                continue
            obs = env.observe(agent)
            info = env.infos.get(agent, {})
            action = self._opponents.select_action(agent, obs, info)
            self._opponents.check_legal_move(agent, action, obs, info)
            self._play_move(agent, action)
            for rewarded_agent, reward in env.rewards.items():
                rewards[rewarded_agent] += reward

        self._is_over = not self._has_playing_agents()
        if not self._is_over:
            self.agents = [agent for agent in env.agents if agent in self.possible_agents]
        self.rewards = {agent: rewards[agent] for agent in self.agents}
        self._cumulative_rewards = {
            agent: self._cumulative_rewards.get(agent, 0) + rewards[agent] for agent in self.agents
        }
        self.terminations = {agent: env.terminations.get(agent, True) for agent in self.agents}
        self.truncations = {agent: env.truncations.get(agent, False) for agent in self.agents}
        self.infos = {agent: {**first_infos.get(agent, {}), **env.infos.get(agent, {})} for agent in self.agents}
        if self.agents:
            self.agent_selection = self.agents[0] if self._is_over else env.agent_selection

    def _has_playing_agents(self) -> bool:
        """Whether the game goes on, and an exposed agent still has a turn in it."""
        return bool(list_playing_agents(self.env)) and any(agent in self.possible_agents for agent in self.env.agents)

    def _play_move(self, agent: Any, action: Any) -> None:
        is_opponents_turn = agent not in self.possible_agents
        has_turn_passed = self._is_opponents_turn not in (None, is_opponents_turn)
        has_opponents = len(self.possible_agents) < len(self.env.possible_agents)
        self._is_opponents_turn = is_opponents_turn
        self._consecutive_move_count = 0 if has_turn_passed else self._consecutive_move_count + has_opponents
        if self._consecutive_move_count > _MAX_CONSECUTIVE_MOVES:
            raise InputError(
                f"The turn never passes between {self.possible_agents} and their opponents: it did not in "
                f"{_MAX_CONSECUTIVE_MOVES:,} moves, and is still with {agent!r}. `step` must set `agent_selection`."
            )
        self.env.step(action)
