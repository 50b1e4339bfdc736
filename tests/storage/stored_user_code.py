"""The user's environments and method that runs in tests/stored were trained with. Their states declare no keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from manyways import Env, Method, Outcome, Spec, Table, View


class LineState(NamedTuple):
    position: jax.Array
    age: jax.Array  # a name that the 1 -> 2 migration must leave alone in a user's state


class MaskedLine(Env):
    """Moves along a line. The action that would leave it is masked."""

    spec = Spec(spaces.Box(0, 4, (1,)), spaces.Discrete(3), max_steps=6, features=("position",), masked=True)

    def reset(self, key, context):
        return LineState(jax.random.randint(key, (), 0, 5), jnp.int32(0))

    def view(self, state):
        mask = jnp.stack([state.position > 0, True, state.position < 4])
        return View(jnp.float32(state.position).reshape(1, 1), jnp.ones(1, bool), mask[None])

    def step(self, state, action, noise, context):
        position = state.position + action.reshape(()).astype(jnp.int32) - 1
        reward = jnp.float32(position).reshape(1)
        return LineState(position, state.age + 1), Outcome(reward, jnp.zeros(1, bool), reward[None])


class CameraLine(Env):
    """Observes its position as a number and as the brightness of an image."""

    spec = Spec(
        spaces.Dict({"camera": spaces.Box(0, 255, (8, 8, 1), np.uint8), "position": spaces.Box(-9, 9, (1,))}),
        spaces.Box(-1, 1, (1,)),
        max_steps=5,
        features=("position",),
    )

    def reset(self, key, context):
        return LineState(jax.random.uniform(key, (1,), minval=-1), jnp.int32(0))

    def view(self, state):
        pixels = jnp.floor(120 + 15 * state.position) + jnp.arange(64) % 7
        obs = {"camera": pixels.astype(jnp.uint8).reshape(1, 8, 8, 1), "position": state.position[None]}
        return View(obs, jnp.ones(1, bool))

    def step(self, state, action, noise, context):
        position = state.position + action[0]
        return LineState(position, state.age + 1), Outcome(-jnp.abs(position), jnp.zeros(1, bool), position[None])


class CountingState(NamedTuple):
    running: Table  # another name that the migration renames in built-in states only
    readings: jax.Array


class CountingMethod(Method):
    """Tracks mean features and counts its rollouts, without changing the objective."""

    def init(self, setup, obs_size, rng):
        return CountingState(Table.empty(setup.latents.region_count, len(setup.contexts), setup.features), jnp.int32(0))

    def observe(self, state, steps, lens, key):
        return CountingState(lens.track(state.running, lens.features(steps), steps, 100), state.readings + 1)
