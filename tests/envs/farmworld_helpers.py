"""Helpers that build and step Farmworld in tests."""

import jax
import numpy as np

from manyways.core.config_base import deep_merge
from manyways.envs.farmworld import PRESETS, Farmworld

# Compilation dominates these tests' time, and LLVM's optimizer dominates compilation.
FAST_COMPILE = {"xla_backend_optimization_level": 0}


def make_preset(name, **overrides):
    return Farmworld.parse(deep_merge(PRESETS[name][1], overrides))


def get_coordinates(env, state):
    """Return the (row, column) of every unit."""
    return np.stack(np.divmod(state.cell, env.layout.shape[1]), axis=-1) - env.layout.border


def sample_initial_states(env, num_envs):
    def reset():
        return jax.vmap(lambda key: env.reset(key, {}))(jax.random.split(jax.random.key(0, impl="rbg"), num_envs))

    return jax.device_get(jax.jit(reset, compiler_options=FAST_COMPILE)())


def make_batched_step(env, observe=True):
    """Return a batched `(states, actions, noise) -> (states, outcomes, views)` with NumPy results."""

    def step(state, action, noise):
        state, outcome = env.step(state, action, noise, {})
        return state, outcome, env.view(state) if observe else None

    compiled = jax.jit(jax.vmap(step), compiler_options=FAST_COMPILE)
    return lambda *inputs: jax.device_get(compiled(*inputs))
