"""The base of the gymnax, JaxMARL and Brax adapters. These libraries are recognized by duck typing, never imported."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from manyways.adapters.features import FeatureReader
from manyways.adapters.nested import index_nested
from manyways.core.action_layout import ActionLayout
from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.numerics.stored_keys import stored_keys

# These libraries take raw PRNG keys: two uint32 words.
_KEY_WORDS = 2
_FLOAT32_MANTISSA_VALUES = 2**23
PLACEHOLDER_KEY = np.zeros(_KEY_WORDS, np.uint32)  # for `jax.eval_shape`


@stored_keys("state", "obs", "alive", "clock")
class AdapterState(NamedTuple):
    env_state: PyTree
    obs: PyTree  # leaves are [agents, ...]
    alive: Bool[Array, " agents"]
    step_count: Int[Array, ""]


class AdapterStep(NamedTuple):
    env_state: PyTree
    obs: PyTree  # leaves are [agents, ...]
    reward: Float[Array, " agents"]
    terminated: Bool[Array, " agents"]
    truncated: Bool[Array, " agents"]
    info: Mapping[str, Any]


class ThirdPartyJaxEnv(Env):
    """An environment that returns its observation together with its state, and takes a PRNG key at each step."""

    time_limit: int | None = None  # the step from which a `done` flag means truncation
    has_fixed_time_limit = False  # the wrapped environment ends its episodes at `spec.max_steps` in any case

    def __init__(self, spec: Spec, feature_reader: FeatureReader) -> None:
        self._spec = dataclasses.replace(spec, noise=_KEY_WORDS)
        self.feature_reader = feature_reader
        jax.eval_shape(self._take_first_step)  # tracing one step gives the feature names
        self._spec = dataclasses.replace(self._spec, features=feature_reader.names)

    @property
    def spec(self) -> Spec:
        return self._spec

    @abstractmethod
    def reset_wrapped(self, key: UInt32[Array, " 2"], context: Context) -> tuple[PyTree, PyTree]:
        """Return the wrapped environment's initial state, and its observations with a leading agent axis."""

    @abstractmethod
    def step_wrapped(
        self, key: UInt32[Array, " 2"], state: AdapterState, action: PyTree, context: Context
    ) -> AdapterStep:
        """Step the wrapped environment once."""

    def reset(self, key: PRNGKeyArray, context: Context) -> AdapterState:
        raw_key = jax.random.bits(key, (_KEY_WORDS,), jnp.uint32)
        env_state, obs = jax.tree.map(jnp.asarray, self.reset_wrapped(raw_key, context))
        return AdapterState(env_state, obs, jnp.ones(self.spec.agents, bool), jnp.int32(0))

    def view(self, state: AdapterState) -> View:
        return View(state.obs, state.alive)

    def step(
        self, state: AdapterState, action: PyTree, noise: Float[Array, " 2"], context: Context
    ) -> tuple[AdapterState, Outcome]:
        raw_key = (noise * _FLOAT32_MANTISSA_VALUES).astype(jnp.uint32)
        result = self.step_wrapped(raw_key, state, action, context)
        next_state = AdapterState(result.env_state, result.obs, state.alive & ~result.terminated, state.step_count + 1)
        # `lax.scan` requires `step` to return exactly the shapes and dtypes of `reset`.
        next_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype).reshape(old.shape), next_state, state)
        features = [
            self.feature_reader.compute_features(
                index_nested(result.obs, agent_index), index_nested(action, agent_index), result.info, jnp
            )
            for agent_index in range(self.spec.agents)
        ]
        outcome = Outcome(result.reward.astype(jnp.float32), result.terminated, jnp.stack(features), result.truncated)
        return next_state, outcome

    def split_done_flag(
        self, state: AdapterState, done: Bool[Array, " agents"], obs: PyTree, autoresets: bool
    ) -> tuple[PyTree, Bool[Array, " agents"], Bool[Array, " agents"]]:
        """Return (obs, terminated, truncated) for an environment whose `done` also covers its own time limit."""
        if not self.time_limit:
            return obs, done, jnp.zeros_like(done)
        timed_out = done.all() & (state.step_count + 1 >= self.time_limit)
        if autoresets:  # the final observation is lost, and the previous one is the closest substitute
            obs = jax.tree.map(lambda new, old: jnp.where(timed_out, old, new), obs, state.obs)
        return obs, done & ~timed_out, done & timed_out

    def _take_first_step(self) -> tuple[AdapterState, Outcome]:
        action_layout = ActionLayout.from_space(self.spec.action_space, "action")
        action = action_layout.decode(jnp.zeros((self.spec.agents, action_layout.size)))
        context = {name: jnp.float32(bounds.low) for name, bounds in self.spec.contexts.items()}
        return self.step(self.reset(jax.random.key(0), context), action, jnp.zeros(_KEY_WORDS), context)


def get_step_function(env: Any) -> tuple[Callable[..., tuple], bool]:
    """Return the step function of a gymnax or JaxMARL environment, and whether it resets automatically.

    `step_env` is looked up on the class, because a wrapper forwards that attribute and would be bypassed.
    """
    if hasattr(type(env), "step_env"):
        return env.step_env, False
    return env.step, True


def add_agent_axis(obs: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], obs)


def to_gymnasium_space(space: Any) -> spaces.Space:
    """Convert a gymnax or JaxMARL space."""
    if isinstance(space, spaces.Space):
        return space
    subspaces = getattr(space, "spaces", None)
    if isinstance(subspaces, Mapping):
        return spaces.Dict([(key, to_gymnasium_space(subspace)) for key, subspace in subspaces.items()])
    if subspaces is not None:
        return spaces.Tuple([to_gymnasium_space(subspace) for subspace in subspaces])
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    dtype: type[np.uint8 | np.float32] = np.uint8 if space.dtype == np.uint8 else np.float32
    return spaces.Box(np.full(shape, space.low, dtype), np.full(shape, space.high, dtype), dtype=dtype)
