"""A user's feature function on a native environment. The function's `info` holds the declared features."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt8

from manyways.adapters.features import FeatureFunction, FeatureReader
from manyways.adapters.nested import index_nested
from manyways.core.action_layout import ActionLayout
from manyways.core.env import Context, Env, HostStep, HostVectorEnv, Outcome, Spec, View
from manyways.core.errors import wrap_env_errors
from manyways.numerics.array_types import AnyArray


def _compute_agent_features(
    reader: FeatureReader,
    spec: Spec,
    xp: ModuleType,
    obs: PyTree,
    action: PyTree,
    declared_features: Float[AnyArray, " declared"],
) -> Float[AnyArray, " features"]:
    info = dict(zip(spec.features, declared_features, strict=True))
    return reader.compute_features(obs, action, info, xp)


def _infer_wrapped_spec(reader: FeatureReader, spec: Spec, xp: ModuleType) -> Spec:
    """Return `spec` with the feature names that the function gives for an example step."""
    action_layout = ActionLayout.from_space(spec.action_space, "action")
    obs = spec.observation_space.sample()
    action = action_layout.decode(np.zeros(action_layout.size))
    declared_features = np.zeros(len(spec.features))
    compute_features = partial(_compute_agent_features, reader, spec, xp)
    with wrap_env_errors("The feature function", "a test call"):
        if xp is np:
            compute_features(obs, action, declared_features)
        else:
            jax.eval_shape(compute_features, obs, action, declared_features)
    return replace(spec, features=reader.names)


class FeatureWrapper(Env):
    """JAX traces the function, so it must use only operators and `jax.numpy`."""

    def __init__(self, env: Env, function: FeatureFunction) -> None:
        self.env = env
        self.reader = FeatureReader(function)

    @cached_property
    def spec(self) -> Spec:
        return _infer_wrapped_spec(self.reader, self.env.spec, jnp)

    def reset(self, key: PRNGKeyArray, context: Context) -> PyTree:
        return self.env.reset(key, context)

    def view(self, state: PyTree) -> View:
        return self.env.view(state)

    def step(
        self, state: PyTree, action: PyTree, noise: Float[Array, " noise"], context: Context
    ) -> tuple[PyTree, Outcome]:
        state, outcome = self.env.step(state, action, noise, context)
        compute_features = jax.vmap(partial(_compute_agent_features, self.reader, self.env.spec, jnp))
        return state, outcome._replace(features=compute_features(self.view(state).obs, action, outcome.features))

    def draw(self, state: PyTree, context: Context) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.draw(state, context)

    def draw_together(self, episodes: Mapping[str, PyTree]) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.draw_together(episodes)


class HostFeatureWrapper(HostVectorEnv):
    def __init__(self, env: HostVectorEnv, function: FeatureFunction) -> None:
        self.env = env
        self.num_envs = env.num_envs
        self.reader = FeatureReader(function)
        self.spec = _infer_wrapped_spec(self.reader, env.spec, np)

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        return self.env.reset(env_indices, seeds, context)

    def step(self, action: PyTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        view, outcome = self.env.step(action, active)
        features = np.zeros((*active.shape, len(self.spec.features)), np.float32)
        with wrap_env_errors("The feature function", "a step"):
            for slot in zip(*active.nonzero(), strict=True):
                features[slot] = _compute_agent_features(
                    self.reader, self.env.spec, np, view.obs[slot], index_nested(action, slot), outcome.features[slot]
                )
        return HostStep(view, outcome._replace(features=features))

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.render(env_index)

    def close(self) -> None:
        self.env.close()
