"""PettingZoo turn-based (AEC) environments as a `HostVectorEnv`. One step is the move of one agent."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8

from manyways.adapters.aec_protocol import find_state_layer, get_selected_agent, list_playing_agents, remove_ended_agent
from manyways.adapters.board_rendering import is_two_plane_board, render_board
from manyways.adapters.from_pettingzoo import PettingZooAdapter, read_agent_spec
from manyways.adapters.nested import index_nested
from manyways.adapters.random_episodes import iterate_random_steps
from manyways.adapters.result_validation import read_success, validate_mapping, validate_rewards
from manyways.adapters.sync_vector_env import ProbeResult, PythonEnvSource, SlotIndex, StepBuffers
from manyways.core.env import DEFAULT_MAX_STEPS, ArrayTree, Context, HostStep, Spec, View
from manyways.core.errors import InputError

_MAX_PROBE_MOVES = 1000


class _Move(NamedTuple):
    action: Any
    info: dict[str, Any]  # directly after the move


class _Observation(NamedTuple):
    slot: SlotIndex
    value: Any
    is_final: bool


@dataclass
class _Game:
    """What one instance's episode needs beside the environment's own state."""

    state: Any  # the layer of the environment that holds `agents`, `rewards` and the like
    agent_indices: dict[Any, int]
    alive_agents: list[Any]  # those whose end has not been reported
    initial_rewards: Mapping[Any, float]  # from `reset`; the first step reports them
    acting_agent: Any = None
    step_count: int = 0
    pending_moves: dict[Any, _Move] = field(default_factory=dict)


class PettingZooAecAdapter(PettingZooAdapter):
    def __init__(self, source: PythonEnvSource, spec: Spec, envs: list[Any]) -> None:
        super().__init__(source, spec, envs)
        self._games: dict[int, _Game] = {}  # by id(env)
        self._has_completed_step = False

    @classmethod
    def infer_spec(cls, env: Any) -> Spec:
        env.reset(seed=0)  # some environments define their spaces there
        return replace(read_agent_spec(env), turn_based=True)

    @classmethod
    def probe(cls, source: PythonEnvSource, env: Any) -> ProbeResult:
        """The features are known only once a turn has come back to an agent, which may take more moves."""
        result = super().probe(source, env)
        envs = cls(source, replace(result.spec, features=()), [env])
        envs.spec = replace(envs.spec, masked=bool(envs.action_layout.choices))
        for _ in itertools.islice(iterate_random_steps(envs, 0, {}), _MAX_PROBE_MOVES):
            if envs._has_completed_step:
                break
        spec = replace(result.spec, features=source.feature_reader.names, masked=source.mask_reader.has_seen_mask)
        return result._replace(spec=spec)

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        return super().reset(env_indices, seeds, context)._replace(acting=self._get_acting_flags(env_indices))

    def step(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        view, outcome = super().step(action, active)
        return HostStep(view._replace(acting=self._get_acting_flags(np.arange(self.num_envs))), outcome)

    def reset_env(self, env: Any, seed: int, buffers: StepBuffers, batch_index: int) -> None:
        env.reset(seed=seed)
        state = find_state_layer(env)
        agent_indices = {agent: index for index, agent in enumerate(env.possible_agents)}
        game = self._games[id(env)] = _Game(state, agent_indices, list(state.agents), dict(state.rewards))
        buffers.alive[batch_index, [agent_indices[agent] for agent in game.alive_agents]] = True
        # Opponents inside `env` may have ended the game already. No agent acts then, and the first step reports it.
        if game.alive_agents and get_selected_agent(state) in list_playing_agents(state):
            game.acting_agent = state.agent_selection
            self._write_observations(buffers, [self._observe(env, game, game.acting_agent, buffers, batch_index)])

    def step_envs(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"], buffers: StepBuffers) -> None:
        observations: list[_Observation] = []
        for env_index in np.flatnonzero(active.any(1)).tolist():
            env = self.envs[env_index]
            game = self._games[id(env)]
            if game.initial_rewards:
                self._add_rewards(game, game.initial_rewards, buffers, env_index)
                game.initial_rewards = {}
            if game.acting_agent is not None:
                self._play_move(env, game, index_nested(action, (env_index, game.agent_indices[game.acting_agent])))
                self._add_rewards(game, game.state.rewards, buffers, env_index)
            game.step_count += 1
            observations += self._advance_to_next_turn(env, game, buffers, env_index)
        self._write_observations(buffers, observations)

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        """Return the game's own frame or, if it has none, the board that its first agent observes."""
        if (frame := super().render(env_index)) is not None:
            return frame
        env = self.envs[env_index]
        obs = env.observe(env.possible_agents[0])
        planes = np.asarray(obs.get("observation") if isinstance(obs, Mapping) else obs)
        return render_board(planes) if is_two_plane_board(planes.shape) else None

    def _play_move(self, env: Any, game: _Game, action: Any) -> None:
        agent = game.acting_agent
        try:
            env.step(action)
        except InputError:
            raise
        except Exception as error:
            mask_state = "The mask allows it" if self.source.mask_reader.has_seen_mask else "The game has no mask"
            raise InputError(
                f"`step` failed on the move {action} of {agent!r} ({type(error).__name__}: {error}). If that move is "
                f"illegal, exclude it in observation['action_mask'] or info['action_mask']. {mask_state}."
            ) from error
        game.pending_moves[agent] = _Move(action, dict(_get_info(game.state, agent)))

    def _add_rewards(self, game: _Game, rewards: Mapping[Any, Any], buffers: StepBuffers, env_index: int) -> None:
        rewards = validate_mapping(rewards, "step", "rewards")
        if all(isinstance(reward, int | float) and not reward for reward in rewards.values()):  # most moves
            return
        values = validate_rewards([rewards.get(agent, 0) for agent in game.agent_indices], list(game.agent_indices))
        buffers.reward[env_index] += values

    def _advance_to_next_turn(self, env: Any, game: _Game, buffers: StepBuffers, env_index: int) -> list[_Observation]:
        """Report the agents whose episodes end before the next move, and then the agent that makes it."""
        state = game.state
        observations = []

        def end_episode(agent: Any) -> None:
            slot = (env_index, game.agent_indices[agent])
            is_truncated = state.truncations.get(agent, False) and not state.terminations.get(agent, False)
            (buffers.truncated if is_truncated else buffers.terminated)[slot] = True
            buffers.success[slot] = read_success(_get_info(state, agent))
            observations.append(self._observe(env, game, agent, buffers, env_index, is_final=True))
            game.alive_agents.remove(agent)

        # While the game goes on, an agent ends at its own last turn, because it may receive rewards until then.
        while (playing_agents := list_playing_agents(state)) and get_selected_agent(state) not in playing_agents:
            if state.agent_selection in game.alive_agents:
                end_episode(state.agent_selection)
            remove_ended_agent(env)
        remaining_agents = list(state.agents) if playing_agents else []
        for agent in [agent for agent in game.alive_agents if agent not in remaining_agents]:
            end_episode(agent)
        game.alive_agents = remaining_agents
        game.acting_agent = state.agent_selection if playing_agents else None

        # At the time limit, the collector truncates the waiting agents' steps too.
        is_time_limit = game.step_count >= (self.spec.max_steps or DEFAULT_MAX_STEPS)
        for agent in remaining_agents:
            buffers.alive[env_index, game.agent_indices[agent]] = True
            if agent == game.acting_agent or is_time_limit:
                observations.append(self._observe(env, game, agent, buffers, env_index, agent != game.acting_agent))
        return observations

    def _observe(
        self, env: Any, game: _Game, agent: Any, buffers: StepBuffers, batch_index: int, is_final: bool = False
    ) -> _Observation:
        """Observe `agent`, and write its mask and the features of the step that this observation completes."""
        slot = (batch_index, game.agent_indices[agent])
        obs = env.observe(agent)
        info = _get_info(game.state, agent)
        if not is_final:
            self.write_mask(buffers, slot, obs, info)
        if (move := game.pending_moves.pop(agent, None)) is not None:
            # A game may clear `infos` at every move, so what it reported directly after this one counts too.
            self.write_features(buffers, slot, obs, move.action, {**move.info, **info})
            self._has_completed_step = True
        return _Observation(slot, obs, is_final)

    def _write_observations(self, buffers: StepBuffers, observations: list[_Observation]) -> None:
        if observations:
            slots, values, is_final = zip(*observations, strict=True)
            buffers.obs[tuple(np.transpose(slots))] = self.obs_layout.flatten_sequence(values, np.array(is_final))

    def _get_acting_flags(self, env_indices: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, "batch agents"]:
        acting = np.zeros((len(env_indices), self.spec.agents), bool)
        for batch_index, env_index in enumerate(env_indices):
            game = self._games.get(id(self.envs[env_index]))
            if game is not None and game.acting_agent is not None:
                acting[batch_index, game.agent_indices[game.acting_agent]] = True
        return acting


def _get_info(env: Any, agent: Any) -> Mapping[str, Any]:
    return validate_mapping(env.infos.get(agent, {}), "step", f"infos[{agent!r}]")
