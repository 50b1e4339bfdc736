"""PettingZoo parallel environments as a `HostVectorEnv`, with one agent slot for each possible agent."""

import itertools
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from manyways.adapters.aec_protocol import is_aec_env
from manyways.adapters.nested import index_nested
from manyways.adapters.result_validation import (
    STEP_FIELDS,
    call_reset,
    unpack_result,
    validate_mapping,
    validate_step_results,
)
from manyways.adapters.sync_vector_env import StepBuffers, SyncHostVectorEnv, get_metadata
from manyways.core.env import ArrayTree, Spec
from manyways.core.errors import InputError, import_extra

_DEFAULT_FPS = 10


class PettingZooAdapter(SyncHostVectorEnv):
    @classmethod
    def infer_spec(cls, env: Any) -> Spec:
        call_reset(env, seed=0)  # some environments define their spaces there
        return read_agent_spec(env)

    def apply_context(self, env: Any, context: Mapping[str, float]) -> None:
        super().apply_context(env, context)
        if hasattr(env, "set_opponent_context"):
            env.set_opponent_context(context)

    def reset_env(self, env: Any, seed: int, buffers: StepBuffers, batch_index: int) -> None:
        observations, infos = call_reset(env, seed=seed)
        self._write_views(env, validate_mapping(observations, "reset", "obs"), infos, buffers, batch_index)

    def step_envs(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"], buffers: StepBuffers) -> None:
        for env_index in np.flatnonzero(active.any(1)).tolist():
            env = self.envs[env_index]
            agent_indices = np.flatnonzero(active[env_index])
            slots = {env.possible_agents[index]: (env_index, index) for index in agent_indices.tolist()}
            actions = {agent: index_nested(action, slot) for agent, slot in slots.items()}
            fields = zip(unpack_result(env.step(actions), "step", STEP_FIELDS), STEP_FIELDS, strict=True)
            observations, rewards, terminated, truncated, infos = (
                validate_mapping(value, "step", name) for value, name in fields
            )
            _check_agent_names(env, rewards)
            agent_results = [
                (None, rewards.get(name, 0), terminated.get(name, 0), truncated.get(name, 0), infos.get(name, {}))
                for name in slots
            ]
            batch = validate_step_results(agent_results, list(slots))
            self.write_outcomes(buffers, (env_index, agent_indices), batch)
            ended_agents = set(itertools.compress(slots, batch.terminated | batch.truncated))
            self._write_views(env, observations, infos, buffers, env_index, slots, ended_agents)
            for (agent, slot), info in zip(slots.items(), batch.infos, strict=True):
                if agent in observations:
                    self.write_features(buffers, slot, observations[agent], actions[agent], info)

    def _write_views(
        self,
        env: Any,
        observations: Mapping,
        infos: Mapping,
        buffers: StepBuffers,
        batch_index: int,
        stepped_agents: Container[Any] = (),
        ended_agents: Container[Any] = (),
    ) -> None:
        """Write the views of the live agents, and the final observations of those that have just left `env.agents`."""
        live_agents = set(env.agents)
        agent_indices, agent_observations, is_final = [], [], []
        for agent_index, agent in enumerate(env.possible_agents):
            is_alive = agent in live_agents
            if is_alive and agent not in observations:
                raise InputError(f"obs has no entry for {agent!r}, which is in `agents`; it has {list(observations)}.")
            if not is_alive and not (agent in stepped_agents and agent in observations):
                continue
            agent_indices.append(agent_index)
            agent_observations.append(observations[agent])
            is_final.append(not is_alive or agent in ended_agents)
            buffers.alive[batch_index, agent_index] = is_alive
            if buffers.mask is not None and not is_final[-1]:
                info = validate_mapping(infos.get(agent, {}), "step" if stepped_agents else "reset", f"info[{agent!r}]")
                self.write_mask(buffers, (batch_index, agent_index), observations[agent], info)
        if agent_indices:
            flat_obs = self.obs_layout.flatten_sequence(agent_observations, np.array(is_final))
            buffers.obs[batch_index, agent_indices] = flat_obs


def read_agent_spec(env: Any) -> Spec:
    """Return the spec of a parallel or AEC environment that has been reset."""
    first_agent, *other_agents = env.possible_agents
    observation_space = env.observation_space(first_agent)
    action_space = env.action_space(first_agent)
    for agent in other_agents:
        if env.observation_space(agent) != observation_space or env.action_space(agent) != action_space:
            raise InputError(
                f"The agents {first_agent!r} and {agent!r} have different spaces. Select the agents to train with "
                "--agents PATTERN, and a policy for the rest with --others, or train each side with "
                "--team NAME=PATTERN."
            )
    metadata = get_metadata(env)
    return Spec(
        observation_space,
        action_space,
        agents=len(env.possible_agents),
        rewards=metadata.get("rewards", "auto"),
        fps=metadata.get("render_fps") or _DEFAULT_FPS,
    )


def _check_agent_names(env: Any, rewards: Mapping) -> None:
    """An agent may lack a reward, so a dict with other keys than the agents' names would be read as zeros."""
    if rewards and rewards.keys().isdisjoint(env.possible_agents):
        raise InputError(f"`step` returned reward for {list(rewards)}; expected keys from {list(env.possible_agents)}.")


def wrap_with_opponents(make_env: Callable[[], Any], agents: str, others: Any, members: tuple[Any, ...] = ()) -> Any:
    """Construct a PettingZoo environment in which `others` controls every agent that does not match `agents`."""
    import_extra("pettingzoo", "pettingzoo")
    from manyways.adapters.wrappers.fixed_opponents import AecOpponentsWrapper, FixedOpponentsWrapper

    env = make_env()
    if not hasattr(env, "possible_agents"):
        raise InputError(
            f"agents={agents!r} requires a PettingZoo environment, a pgx game or a built-in with several agents; "
            f"got a {type(env).__name__}."
        )
    wrapper_class = AecOpponentsWrapper if is_aec_env(env) else FixedOpponentsWrapper
    return wrapper_class(env, agents, others, members)
