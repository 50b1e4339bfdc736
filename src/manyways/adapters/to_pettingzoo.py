"""A multi-agent task as a PettingZoo environment: parallel, or AEC if it is turn-based."""

import copy
import itertools
from typing import Any

import gymnasium
import numpy as np
import pettingzoo
from jaxtyping import UInt8

from manyways.adapters.single_env_runner import SingleEnvRunner
from manyways.core.env import View
from manyways.core.errors import InputError
from manyways.core.observation_layout import MASK_KEY
from manyways.core.task import Task


class _TaskEnv:
    def __init__(self, task: Task, render_mode: str | None) -> None:
        self._runner = SingleEnvRunner(task, render_mode)
        self._rng = np.random.default_rng()
        self.render_mode = render_mode
        self.metadata = self._runner.metadata | {"rewards": task.spec.rewards}
        self.possible_agents = [f"agent_{index}" for index in range(task.spec.agents)]
        self.agents: list[str] = []
        self.observation_spaces = dict.fromkeys(self.possible_agents, task.spec.observation_space)
        # Copies, so that seeding one agent's space does not affect the others.
        self.action_spaces = {agent: copy.deepcopy(task.spec.action_space) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space:
        return self.action_spaces[agent]

    def render(self) -> UInt8[np.ndarray, "height width 3"] | None:
        return self._runner.render() if self.render_mode else None

    def close(self) -> None:
        self._runner.close()

    def _reset_runner(self, seed: int | None) -> View:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        return self._runner.reset(self._rng)


class ParallelEnv(_TaskEnv, pettingzoo.ParallelEnv):
    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        view = self._reset_runner(seed)
        live_indices = np.flatnonzero(view.alive).tolist()
        observations = {self.possible_agents[index]: self._runner.get_obs(view, index) for index in live_indices}
        self.agents = list(observations)
        return observations, {agent: self._runner.get_context_info() for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        for agent in self.agents:
            if agent not in actions:
                raise InputError(f"`actions` has no action for {agent!r}, which is alive.")
        active = np.isin(self.possible_agents, self.agents)
        placeholder = np.zeros(self._runner.task.spec.action_space.shape or ())
        result = self._runner.step([actions.get(agent, placeholder) for agent in self.possible_agents], active)
        reported_indices = np.flatnonzero(active | result.view.alive[0]).tolist()
        steps = {self.possible_agents[index]: self._runner.get_agent_step(result, index) for index in reported_indices}
        self.agents = [agent for agent, step in steps.items() if not step.terminated and not step.truncated]
        return (
            {agent: step.obs for agent, step in steps.items()},
            {agent: step.reward for agent, step in steps.items()},
            {agent: step.terminated for agent, step in steps.items()},
            {agent: step.truncated for agent, step in steps.items()},
            {agent: step.info for agent, step in steps.items()},
        )


class AecEnv(_TaskEnv, pettingzoo.AECEnv):
    """`infos` has the acting agent's action mask, and the features of its previous step."""

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        view = self._reset_runner(seed)
        self.agents = list(itertools.compress(self.possible_agents, view.alive[0]))
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict(self.rewards)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: self._runner.get_context_info() for agent in self.agents}
        self._actions = [np.zeros(self._runner.task.spec.action_space.shape or ())] * len(self.possible_agents)
        self._select_next_agent(view)

    def observe(self, agent: str) -> Any:
        return self._runner.get_obs(self._view, self.possible_agents.index(agent))

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._actions[self.possible_agents.index(agent)] = action
        result = self._runner.step(self._actions, np.isin(self.possible_agents, self.agents))
        self._cumulative_rewards[agent] = 0.0
        for index, name in enumerate(self.possible_agents):
            if name in self.agents or result.view.alive[0, index]:
                step = self._runner.get_agent_step(result, index)
                _, self.rewards[name], self.terminations[name], self.truncations[name], self.infos[name] = step
                self._cumulative_rewards[name] = self._cumulative_rewards.get(name, 0.0) + step.reward
        self.agents = list(self.rewards)
        self._select_next_agent(result.view)

    def _select_next_agent(self, view: View) -> None:
        assert view.acting is not None
        self._view = view
        agent_index = int(view.acting[0].argmax())
        self.agent_selection = self.possible_agents[agent_index]
        if view.mask is not None and self.agent_selection in self.infos:
            self.infos[self.agent_selection][MASK_KEY] = np.asarray(view.mask[0, agent_index], np.int8)
        self._skip_agent_selection = None
        self._deads_step_first()
