"""JaxMARL environments as an `Env`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, PyTree, UInt32

from manyways.adapters.features import FeatureReader
from manyways.adapters.nested import index_nested
from manyways.adapters.third_party_base import (
    PLACEHOLDER_KEY,
    AdapterState,
    AdapterStep,
    ThirdPartyJaxEnv,
    get_step_function,
    to_gymnasium_space,
)
from manyways.core.env import Context, Spec, View
from manyways.core.errors import InputError

_MASK_METHODS = ("get_avail_actions", "get_legal_moves")  # Hanabi has the second

MaskFunction = Callable[[PyTree], Mapping[str, Array]]


def is_jaxmarl_env(env: object) -> bool:
    return hasattr(env, "num_agents") and hasattr(env, "step_env")


class JaxMarlAdapter(ThirdPartyJaxEnv):
    """Every agent's episode lasts until `dones["__all__"]`, because a dead agent still receives the team's reward."""

    def __init__(self, env: Any, feature_reader: FeatureReader) -> None:
        self.env = env
        self.agents = list(env.agents)
        observation_space, action_space = self._get_spaces(self.agents[0])
        for agent in self.agents[1:]:
            if self._get_spaces(agent) != (observation_space, action_space):
                raise InputError(f"The agents {self.agents[0]!r} and {agent!r} have different spaces.")
        self.time_limit = _get_time_limit(env)
        self.has_fixed_time_limit = self.time_limit is not None
        self._compute_masks = None if isinstance(action_space, spaces.Box) else _find_mask_function(env)
        spec = Spec(
            observation_space,
            action_space,
            agents=len(self.agents),
            # MPE and SMAX compare their step counter before they increment it, so they take one more step.
            max_steps=self.time_limit and self.time_limit + 1,
            masked=self._compute_masks is not None,
        )
        super().__init__(spec, feature_reader)

    def reset_wrapped(self, key: UInt32[Array, " 2"], context: Context) -> tuple[PyTree, PyTree]:
        obs, env_state = self.env.reset(key)
        return env_state, self._stack_agents(obs)

    def view(self, state: AdapterState) -> View:
        if self._compute_masks is None:
            return super().view(state)
        mask = self._stack_agents(self._compute_masks(state.env_state))
        return View(state.obs, state.alive, mask.astype(bool))

    def step_wrapped(
        self, key: UInt32[Array, " 2"], state: AdapterState, action: PyTree, context: Context
    ) -> AdapterStep:
        step, autoresets = get_step_function(self.env)
        actions = {agent: index_nested(action, index) for index, agent in enumerate(self.agents)}
        obs, env_state, rewards, dones, info = step(key, state.env_state, actions)
        done = jnp.full(len(self.agents), dones["__all__"], bool)
        obs, terminated, truncated = self.split_done_flag(state, done, self._stack_agents(obs), autoresets)
        return AdapterStep(env_state, obs, self._stack_agents(rewards), terminated, truncated, info)

    def _get_spaces(self, agent: str) -> tuple[spaces.Space, spaces.Space]:
        return to_gymnasium_space(self.env.observation_space(agent)), to_gymnasium_space(self.env.action_space(agent))

    def _stack_agents(self, values: Mapping[str, PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(values[agent] for agent in self.agents))


def _get_time_limit(env: Any) -> int | None:
    if hasattr(env, "num_inner_steps"):  # the coin game and STORM
        return env.num_inner_steps * env.num_outer_steps
    return getattr(env, "max_steps", None) or getattr(env, "episode_length", None)


def _find_mask_function(env: Any) -> MaskFunction | None:
    """Return the function from a state of `env` to its agents' masks, or None if it has no masks."""
    methods = [getattr(env, name) for name in _MASK_METHODS if hasattr(env, name)]
    state_shapes = jax.eval_shape(env.reset, PLACEHOLDER_KEY)[1]
    # A log wrapper forwards these methods, but they take the state that it nests under `env_state`.
    for depth in range(len(_list_nested_states(state_shapes))):
        for method in methods:
            compute_masks = partial(_call_on_nested_state, method, depth)
            with suppress(NotImplementedError, AttributeError):
                if jax.eval_shape(compute_masks, state_shapes):
                    return compute_masks
    return None


def _call_on_nested_state(method: MaskFunction, depth: int, env_state: PyTree) -> Mapping[str, Array]:
    return method(_list_nested_states(env_state)[depth])


def _list_nested_states(env_state: PyTree) -> list[PyTree]:
    return [env_state, *_list_nested_states(env_state.env_state)] if hasattr(env_state, "env_state") else [env_state]
