"""Brax and MuJoCo Playground environments as an `Env`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PyTree, UInt32

from manyways.adapters.features import FeatureReader
from manyways.adapters.third_party_base import (
    PLACEHOLDER_KEY,
    AdapterState,
    AdapterStep,
    ThirdPartyJaxEnv,
    add_agent_axis,
)
from manyways.core.env import Context, Spec
from manyways.core.errors import InputError

_DEFAULT_EPISODE_LENGTH = 1000  # the default of `brax.envs.create`


def is_brax_env(env: object) -> bool:
    return hasattr(env, "action_size") and hasattr(env, "reset")


class BraxAdapter(ThirdPartyJaxEnv):
    """The feature function receives the state's `metrics` as `info`."""

    def __init__(self, env: Any, feature_reader: FeatureReader) -> None:
        if getattr(env, "batch_size", None):
            raise InputError(
                f"The Brax environment has batch_size={env.batch_size}, but manyways batches the instances itself. "
                "Create it without a batch_size."
            )
        # AutoResetWrapper would replace each episode's final observation with the next episode's first.
        self.env = env.env if type(env).__name__ == "AutoResetWrapper" else env
        obs_shapes = jax.eval_shape(self.env.reset, PLACEHOLDER_KEY).obs
        boxes = jax.tree.map(lambda leaf: spaces.Box(-np.inf, np.inf, leaf.shape), obs_shapes)
        # An EpisodeWrapper applies both settings itself. Without one, a Playground task has them in its config.
        self.has_fixed_time_limit = hasattr(env, "episode_length")
        settings = env if self.has_fixed_time_limit else getattr(env, "_config", None)
        action_repeat = getattr(settings, "action_repeat", 1)
        self._repeat_count = 1 if self.has_fixed_time_limit else action_repeat
        spec = Spec(
            observation_space=spaces.Dict(dict(boxes)) if isinstance(boxes, Mapping) else boxes,
            action_space=spaces.Box(-1, 1, (env.action_size,)),
            max_steps=math.ceil(getattr(settings, "episode_length", _DEFAULT_EPISODE_LENGTH) / action_repeat),
        )
        super().__init__(spec, feature_reader)

    def reset_wrapped(self, key: UInt32[Array, " 2"], context: Context) -> tuple[PyTree, PyTree]:
        env_state = self.env.reset(key)
        return env_state, add_agent_axis(env_state.obs)

    def step_wrapped(
        self, key: UInt32[Array, " 2"], state: AdapterState, action: PyTree, context: Context
    ) -> AdapterStep:
        # Brax's `step` mutates the state's dictionaries, so pass a copy of the containers.
        env_state = jax.tree.map(lambda leaf: leaf, state.env_state)
        reward = jnp.zeros(1, jnp.float32)
        for _ in range(self._repeat_count):
            env_state = self.env.step(env_state, action[0])
            reward += env_state.reward
        done = jnp.reshape(env_state.done, 1) > 0
        truncated = jnp.reshape(env_state.info.get("truncation", 0), 1) > 0
        obs = add_agent_axis(env_state.obs)
        return AdapterStep(env_state, obs, reward, done & ~truncated, truncated, env_state.metrics)
