"""The interface of a diversity method: an immutable value with pure hooks, which every learner calls alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from manyways.core.binned_means import Table, compute_context_bin_weights
from manyways.core.config_base import Settings
from manyways.core.env import Range
from manyways.core.episode_log import EpisodeLog
from manyways.core.errors import InputError
from manyways.core.latents import ANCHOR_SHARE, Finite, LatentSpace, PositiveShares, Sphere
from manyways.core.transition import FeatureAggregation, Transition
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.devices import ONE_DEVICE, Devices
from manyways.numerics.returns import compute_quality
from manyways.numerics.running_stats import RunningMeanStd
from manyways.numerics.stored_keys import stored_keys

DEFAULT_MEMBERS = 5
_RETURN_MEMORY_EPISODES = 10
_MIN_FILL_FRACTION = 0.05  # below this, a bin has too few episodes to estimate its quality
_QUALITY_BOUNDS = (-1, 2)


class Stream(NamedTuple):
    """A reward signal whose discounted sum the critic learns to predict."""

    name: str
    width: int = 1
    twins: Literal["min", "mean"] = "mean"  # how SAC combines its two critics
    entropy: bool = False  # whether SAC adds the policy's entropy to the sum


TASK = Stream("task", twins="min", entropy=True)


@dataclass(frozen=True)
class RunProperties:
    """The properties of a run on which a method's defaults and checks may depend."""

    learner: str  # "ppo" or "sac"
    is_jittable: bool  # the environment is written in JAX
    has_bounded_continuous_actions: bool
    has_selected_features: bool  # the config sets `features`
    feature_count: int = 0
    has_floor: bool = True
    has_member_count: bool = False  # the config sets `members`


@dataclass(frozen=True)
class Setup:
    """The constants of a training run."""

    latents: LatentSpace
    features: int  # the number of features
    contexts: tuple[Range, ...]  # the ranges of the contexts that the policy observes
    floor: float  # the quality threshold that members should meet; 0 if there is none
    num_agent_slots: int = 1  # over all env instances
    devices: Devices = ONE_DEVICE
    is_off_policy: bool = False  # `rewards` and `weights` receive replayed batches, not the latest rollout
    feature_aggregations: tuple[FeatureAggregation, ...] = ()  # empty if every feature is a mean

    def has_aggregation(self, aggregation: FeatureAggregation) -> Bool[np.ndarray, "1 features"]:
        return np.array([self.feature_aggregations or ("mean",) * self.features]) == aggregation

    @property
    def has_floor(self) -> bool:
        return self.floor > 0

    @property
    def aim(self) -> float:
        """The target quality. Members scatter around it, so it lies halfway between `floor` and 1."""
        return (1 + self.floor) / 2

    def compute_context_weights(self, context: Float[AnyArray, "batch contexts"]) -> Float[Array, "batch context_bins"]:
        return compute_context_bin_weights(context, self.contexts)


@stored_keys("returns", "random", "features")
class TrainingStatistics(NamedTuple):
    """Running episode returns and feature moments. Learners maintain them, so all methods measure quality alike."""

    returns: Table
    random_returns: Table  # of a random policy, with a single latent bin
    features: RunningMeanStd

    @classmethod
    def initialize(cls, setup: Setup) -> "TrainingStatistics":
        num_contexts = len(setup.contexts)
        return cls(
            returns=Table.empty(setup.latents.region_count, num_contexts, 1),
            random_returns=Table.empty(1, num_contexts, 1),
            features=RunningMeanStd.initialize(setup.features),
        )

    def update(self, steps: Transition, setup: Setup) -> "TrainingStatistics":
        latent_weights = setup.latents.compute_bin_weights(steps.latent)
        context_weights = setup.compute_context_weights(steps.context)
        returns = self.returns.update(
            steps.earned[:, None], latent_weights, context_weights, steps.ended, _RETURN_MEMORY_EPISODES
        )
        return self._replace(returns=returns, features=self.features.update(steps.features, steps.valid))

    def with_random_baseline(
        self, returns: Float[AnyArray, " episodes"], context: Float[AnyArray, "episodes contexts"], setup: Setup
    ) -> "TrainingStatistics":
        """Replace the random policy's returns with a new measurement."""
        latent_weights = jnp.ones((len(returns), 1))
        context_weights = setup.compute_context_weights(context)
        valid = jnp.ones(len(returns), bool)
        table = Table.empty(1, len(setup.contexts), 1)
        table = table.update(returns[:, None], latent_weights, context_weights, valid, memory=1)
        return self._replace(random_returns=table)

    @property
    def is_quality_known(self) -> Bool[AnyArray, "latent_bins context_bins"]:
        """True where both the bin and the anchor have finished episodes, and the anchor beats the random policy."""
        has_episodes = self.returns.fill_fraction > _MIN_FILL_FRACTION
        anchor_beats_random = self.returns.means[:1, :, 0] > self.random_returns.means[..., 0]
        return has_episodes & has_episodes[:1] & anchor_beats_random

    @property
    def quality(self) -> Float[Array, "latent_bins context_bins"]:
        """Recent quality, clipped to [-1, 2], or 0 where it is not known."""
        returns = self.returns.means[..., 0]
        quality = compute_quality(returns, self.random_returns.means[..., 0], returns[:1] + EPSILON)
        return jnp.where(self.is_quality_known, jnp.clip(quality, *_QUALITY_BOUNDS), 0)


class Lens(NamedTuple):
    """The hook context: a read-only view of the learner that calls a hook."""

    setup: Setup
    standing: TrainingStatistics
    # The running standard deviation of the advantages of each stream of width 1, in the units of its reward.
    spreads: Mapping[str, Float[Array, ""]]
    # (batch, latent) -> the actor's `policy.distribution.Distribution` at the batch's states, for those latents.
    distribution: Callable[[Transition, AnyArray], Any]
    # (batch, latent) -> each stream's value at the batch's states, for those latents.
    values: Callable[[Transition, AnyArray], Mapping[str, Float[Array, "batch width"]]]
    # batch -> its normalized next observations.
    observations: Callable[[Transition], Float[Array, "batch obs"]]
    # Like `spreads`, for each column of each stream.
    column_stds: Mapping[str, Float[Array, " width"]] = MappingProxyType({})
    # The fraction of the run's budget that is spent. Only `observe` receives it.
    progress: Float[AnyArray, ""] | float = 0.0

    def features(self, batch: Transition) -> Float[Array, "batch features"]:
        """Return the batch's standardized features."""
        return self.standing.features.standardize(batch.features)

    def own(self, table: Table, batch: Transition) -> Float[AnyArray, "batch width"]:
        """Return the mean in `table` for each transition's latent and context."""
        latent_weights = self.setup.latents.compute_bin_weights(batch.latent)
        means = table.interpolate(self.setup.compute_context_weights(batch.context))
        return (latent_weights[..., None] * means).sum(1)

    def track(self, table: Table, values: Float[AnyArray, "batch width"], steps: Transition, memory: float) -> Table:
        """Return `table` updated with each valid step's `values`. A mean covers about the last `memory` steps."""
        latent_weights = self.setup.latents.compute_bin_weights(steps.latent)
        context_weights = self.setup.compute_context_weights(steps.context)
        return table.update(values, latent_weights, context_weights, steps.valid, memory)

    def lookup(
        self, table: Float[AnyArray, "latent_bins context_bins"], batch: Transition
    ) -> Float[AnyArray, " batch"]:
        """Return the entry of the array `table` for each transition's latent and context."""
        latent_weights = self.setup.latents.compute_bin_weights(batch.latent)
        return ((latent_weights @ table) * self.setup.compute_context_weights(batch.context)).sum(-1)


class Method(Settings):
    """Subclass this, declare settings as typed fields, and override the hooks that you need.

    Hooks that take `lens` run under `jax.jit`. `state` is any pytree of arrays, and is saved in checkpoints.
    The base class is the method `plain`: the same network and latents with no diversity term.
    """

    # The unsupported learners, as (learner, reason) pairs.
    refuses: ClassVar[tuple[tuple[str, str], ...]] = ()

    def get_default_learner(self, run: RunProperties) -> str:
        """Return the learner to use if the config names none."""
        return "ppo"

    def get_default_arguments(self, run: RunProperties) -> dict[str, Any]:
        """Return run-dependent defaults for this method's fields. Values that the user sets take precedence."""
        return {}

    def validate_run(self, run: RunProperties) -> None:
        """Raise an InputError if this method does not support the run."""
        if reason := dict(self.refuses).get(run.learner):
            raise InputError(f"learner={run.learner} is unsupported: {reason}")

    def latents(self, members: int, size: int, anchored: bool) -> LatentSpace:
        """Return the latent space.

        Args:
            members: The setting `members`, or 0 if it is unset.
            size: The setting `network.latent_size`.
            anchored: Whether the run has a quality threshold, which requires an anchor.
        """
        if members:
            return Finite(members)
        return Sphere(size, ANCHOR_SHARE if anchored else 0.0)

    def streams(self, setup: Setup) -> tuple[Stream, ...]:
        """Return the streams that the critic predicts besides the task reward."""
        return ()

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> PyTree:
        """Return the method's initial state."""
        return ()

    def observe(self, state: PyTree, steps: Transition, lens: Lens, key: PRNGKeyArray) -> PyTree:
        """Update `state` from each new rollout, flattened to [time * agent slots].

        Where `steps.ended` is set, `steps.earned` is the episode return.
        """
        return state

    def fit(self, state: PyTree, batch: Transition, lens: Lens, key: PRNGKeyArray) -> PyTree:
        """Update the method's own parameters. Called once for each critic update."""
        return state

    def rewards(self, state: PyTree, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        """Return each stream's reward, [batch] or [batch, width]. "task" defaults to the environment's reward."""
        return {}

    def weights(self, state: PyTree, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        """Return each stream's weight in the actor's objective, [batch] or [batch, width].

        "task" defaults to 1, and the others to 0.
        """
        return {}

    def penalty(self, state: PyTree, batch: Transition, lens: Lens, key: PRNGKeyArray) -> ArrayLike:
        """Return a scalar to add to the actor's loss."""
        return 0.0

    def metrics(self, state: PyTree, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        """Return scalars for `metrics.jsonl`."""
        return {}

    def get_positive_shares(self, state: PyTree) -> PositiveShares:
        """Return the array in `state` that divides training between the halves of each axis of a `Ball`."""
        return None

    def get_episode_log(self, state: PyTree) -> EpisodeLog | None:
        """Return the latest training episodes, if `state` records them, for member selection to reuse."""
        return None
