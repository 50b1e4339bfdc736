"""gymnax environments as an `Env`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from manyways.adapters.features import FeatureReader
from manyways.adapters.nested import index_nested
from manyways.adapters.third_party_base import (
    AdapterState,
    AdapterStep,
    ThirdPartyJaxEnv,
    add_agent_axis,
    get_step_function,
    to_gymnasium_space,
)
from manyways.core.env import Context, Range, Spec


def is_gymnax_env(env: object) -> bool:
    return hasattr(env, "default_params")


class GymnaxAdapter(ThirdPartyJaxEnv):
    """Every finite float in `params` is a context."""

    def __init__(self, env: Any, params: Any, feature_reader: FeatureReader, max_steps: int | None = None) -> None:
        self.env = env
        self.params = env.default_params if params is None else params
        self.time_limit = getattr(self.params, "max_steps_in_episode", None)
        if self.time_limit and max_steps and max_steps > self.time_limit:
            self.time_limit = max_steps
            self.params = dataclasses.replace(self.params, max_steps_in_episode=max_steps)
        contexts = {
            name: Range(value, value)
            for name, value in vars(self.params).items()
            if isinstance(value, float) and np.isfinite(value)
        }
        spec = Spec(
            to_gymnasium_space(env.observation_space(self.params)),
            to_gymnasium_space(env.action_space(self.params)),
            max_steps=self.time_limit,
            contexts=contexts,
        )
        super().__init__(spec, feature_reader)

    def reset_wrapped(self, key: UInt32[Array, " 2"], context: Context) -> tuple[PyTree, PyTree]:
        obs, env_state = self.env.reset(key, dataclasses.replace(self.params, **context))
        return env_state, add_agent_axis(obs)

    def step_wrapped(
        self, key: UInt32[Array, " 2"], state: AdapterState, action: PyTree, context: Context
    ) -> AdapterStep:
        step, autoresets = get_step_function(self.env)
        params = dataclasses.replace(self.params, **context)
        # Depending on gymnax's version, `flags` is (done,) or (terminated, truncated).
        obs, env_state, reward, *flags, info = step(key, state.env_state, index_nested(action, 0), params)
        obs = add_agent_axis(info.get("final_observation", obs))
        flags = [jnp.reshape(flag, 1).astype(bool) for flag in flags]
        if len(flags) > 1:
            terminated, truncated = flags
        elif not autoresets and hasattr(self.env, "is_truncated"):
            terminated = flags[0]
            truncated = jnp.reshape(self.env.is_truncated(env_state, params), 1)
        else:
            obs, terminated, truncated = self.split_done_flag(state, flags[0], obs, autoresets)
        return AdapterStep(env_state, obs, jnp.reshape(reward, 1), terminated, truncated, info)
