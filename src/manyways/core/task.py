"""An environment together with a run's choice of contexts, features and time limit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from manyways.core.action_layout import ActionLayout
from manyways.core.env import Env, Range, Spec, View
from manyways.core.env_factory import EnvFactory
from manyways.core.features import Feature, FeatureSource
from manyways.core.observation_layout import ObsLayout
from manyways.numerics.arrays import expand_leading_dims

_MAX_DEFAULT_FEATURES = 256
_MAX_OBSERVED_FEATURE = 1e12  # sums of squared features must stay finite in float32

_ArrayT = TypeVar("_ArrayT", Array, np.ndarray)


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    spec: Spec
    env_factory: EnvFactory
    ranges: Mapping[str, Range]  # of every context of the environment
    visible: tuple[str, ...]  # the contexts that the policy observes
    selected_features: tuple[Feature, ...] = ()
    overridden_contexts: tuple[str, ...] = ()  # the contexts whose range comes from the config
    uses_default_time_limit: bool = False  # neither the environment nor the config sets `max_steps`
    num_opponents: int = 0  # the agents that `others` controls, which `spec.agents` does not count
    critic_contexts: tuple[str, ...] = ()  # the randomized contexts that only the critics observe
    observation_magnitudes: bool = False  # see `features`

    @property
    def fixed_num_envs(self) -> int | None:
        return self.env_factory.fixed_num_envs

    @property
    def max_steps(self) -> int:
        """The episode time limit. Unlike an environment, a task always has one."""
        assert self.spec.max_steps is not None
        return self.spec.max_steps

    @cached_property
    def obs(self) -> ObsLayout:
        return ObsLayout.from_space(self.spec.observation_space, "observation")

    @cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout.from_space(self.spec.action_space, "action")

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The selected features, else the declared ones, else the means of evenly spaced observation entries.

        The mean of an oscillating entry is about 0 in every style, so `observation_magnitudes` adds that of |entry|.
        """
        if self.selected_features or self.spec.features:
            return self.selected_features or tuple(map(self.build_mean_feature, self.spec.features))
        indices = range(0, self.obs.size, math.ceil(self.obs.size / _MAX_DEFAULT_FEATURES))
        is_signed = ~(self.obs.in_unit_range | self.obs.is_pixel)
        signed_indices = [index for index in indices if self.observation_magnitudes and is_signed[index]]
        magnitudes = [Feature(f"|{self.obs.names[index]}|", "magnitude", (index,)) for index in signed_indices]
        return (*map(self.build_mean_feature, indices), *magnitudes)

    @cached_property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def has_episode_features(self) -> bool:
        """Whether any feature is not a mean over steps."""
        return any(feature.aggregation != "mean" for feature in self.features)

    def build_mean_feature(self, source: FeatureSource) -> Feature:
        return Feature(source if isinstance(source, str) else self.obs.names[source], "mean", (source,))

    def select_features(
        self,
        declared: Float[_ArrayT, "*batch declared"],
        next_obs: Float[_ArrayT, "*batch obs"],
        ended: Bool[_ArrayT, "*batch"],
    ) -> tuple[Float[_ArrayT, "*batch features"], Float[_ArrayT, "*batch features"] | None]:
        """Return `Transition.features` and `Transition.feature_weights`, from the environment's own outputs."""
        if not self.has_episode_features:
            sources = tuple(feature.sources[0] for feature in self.features)
            is_magnitude = np.array([feature.function == "magnitude" for feature in self.features])
            if sources == self.spec.features and not is_magnitude.any():
                return declared, None
            if all(isinstance(source, int) for source in sources):
                entries = _to_feature_values(next_obs[..., np.array(sources)])
                magnitude_mask = expand_leading_dims(is_magnitude, entries)
                return entries.__array_namespace__().where(magnitude_mask, abs(entries), entries), None

        def read_source(source: FeatureSource) -> _ArrayT:
            if isinstance(source, str):
                return declared[..., self.spec.features.index(source)]
            return _to_feature_values(next_obs[..., source])

        terms = [feature.compute_step_terms(read_source, ended.astype(np.float32)) for feature in self.features]
        values, weights = (declared.__array_namespace__().stack(part, axis=-1) for part in zip(*terms, strict=True))
        return values, (weights if self.has_episode_features else None)

    @cached_property
    def visible_columns(self) -> Int[np.ndarray, " visible"]:
        return np.array([list(self.ranges).index(name) for name in self.visible], np.int32)

    @cached_property
    def critic_columns(self) -> Int[np.ndarray, " critic_contexts"]:
        return np.array([list(self.ranges).index(name) for name in self.critic_contexts], np.int32)

    def context_to_dict(self, context: Float[_ArrayT, "*batch contexts"]) -> dict[str, Float[_ArrayT, "*batch"]]:
        """Split `context` into one array for each name, the form that environments take."""
        return {name: context[..., column] for column, name in enumerate(self.ranges)}

    def scale_uniform_to_contexts(
        self, uniform: Float[_ArrayT, "*batch contexts"]
    ) -> Float[_ArrayT, "*batch contexts"]:
        """Map samples from [0, 1) to contexts that are uniform over `self.ranges`."""
        low, high, is_integer = np.array(list(self.ranges.values()), np.float32).reshape(-1, 3).T
        value = expand_leading_dims(low, uniform) + uniform * expand_leading_dims(high - low + is_integer, uniform)
        return value - expand_leading_dims(is_integer, uniform) * (value % 1)

    def sample_contexts(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*batch contexts"]:
        return self.scale_uniform_to_contexts(jax.random.uniform(key, (*shape, len(self.ranges))))


def _to_feature_values(obs_entries: Float[_ArrayT, "..."]) -> Float[_ArrayT, "..."]:
    return obs_entries.astype(np.float32).clip(-_MAX_OBSERVED_FEATURE, _MAX_OBSERVED_FEATURE)


def get_flat_view(env: Env, layout: ObsLayout, state: PyTree) -> View:
    """Return the view of one JAX environment instance, with observations flattened to [agents, size]."""
    view = env.view(state)
    return view._replace(obs=layout.flatten_batch(view.obs, jax.numpy))
