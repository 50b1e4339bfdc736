"""A JAX environment stepped from Python, as a `HostVectorEnv`."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt8, UInt32

from manyways.adapters.nested import index_nested
from manyways.core.env import Context, Env, HostStep, HostVectorEnv, Spec, View
from manyways.core.observation_layout import ObsLayout
from manyways.core.task import get_flat_view
from manyways.numerics.seeding import make_prng_key


class JaxToHostAdapter(HostVectorEnv):
    def __init__(self, env: Env, spec: Spec, num_envs: int) -> None:
        """`spec` is `env.spec` without the ignored observation keys."""
        self.env = env
        self.spec = spec
        self.num_envs = num_envs
        self._obs_layout = ObsLayout.from_space(spec.observation_space, "observation")
        self._states: list[PyTree] = [None] * num_envs
        self._contexts: list[Context] = [{}] * num_envs
        self._rngs = [np.random.default_rng(0)] * num_envs

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        views = []
        for batch_index, env_index in enumerate(env_indices):
            seed = seeds[batch_index]
            env_context = {name: np.asarray(values[batch_index], np.float32) for name, values in context.items()}
            self._contexts[env_index] = env_context
            self._rngs[env_index] = np.random.default_rng(seed)
            self._states[env_index], view = _reset_env(self.env, self._obs_layout, np.uint32(seed), env_context)
            views.append(view)
        return _stack_on_host(views)

    def step(self, action: PyTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        results = []
        for env_index in range(self.num_envs):
            noise = self._rngs[env_index].random(self.spec.noise, np.float32)
            env_action = index_nested(action, env_index)
            self._states[env_index], result = _step_env(
                self.env, self._obs_layout, self._states[env_index], env_action, noise, self._contexts[env_index]
            )
            results.append(result)
        return _stack_on_host(results)

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.draw(jax.device_get(self._states[env_index]), self._contexts[env_index])


@partial(jax.jit, static_argnums=(0, 1))
def _reset_env(env: Env, obs_layout: ObsLayout, seed: UInt32[Array, ""], context: Context) -> tuple[PyTree, View]:
    state = env.reset(make_prng_key(seed), context)
    return state, get_flat_view(env, obs_layout, state)


@partial(jax.jit, static_argnums=(0, 1))
def _step_env(
    env: Env, obs_layout: ObsLayout, state: PyTree, action: PyTree, noise: Float[Array, " noise"], context: Context
) -> tuple[PyTree, HostStep]:
    state, outcome = env.step(state, action, noise, context)
    return state, HostStep(get_flat_view(env, obs_layout, state), outcome)


def _stack_on_host(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)
