"""The data that passes between collectors, policies, learners and methods."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num, PyTree

from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import stored_keys

# What a policy carries from one step of an agent episode to the next: a pytree of arrays with the batch's leading
# axes, or None for a stateless policy. An agent episode starts from zeros.
PolicyState: TypeAlias = PyTree[Array]
NumpyIndex: TypeAlias = int | slice | np.ndarray | tuple[int | slice | np.ndarray | None, ...] | None
# How an episode's feature follows from its steps. The weights are 1 for a mean, `ended` for a total, and any other
# values for a ratio.
FeatureAggregation: TypeAlias = Literal["mean", "total", "ratio"]
Tree = TypeVar("Tree")

TRAINED_POLICY_INDEX = 0


@stored_keys(
    "obs",
    "mask",
    "latent",
    "context",
    "action",
    "log_prob",
    "reward",
    "features",
    "next_obs",
    "terminated",
    "truncated",
    "valid",
    "episode_step",
    "episode_return",
    "final_return",
    "policy_state",
    "policy_index",
    "alive",
    "feature_weights",
    "success",
    "critic_context",
    "opponent_return",
)
class Transition(NamedTuple):
    """Agent steps. A rollout has leading axes [time, slots], and a batch has one leading axis.

    A rollout from a Python environment holds NumPy arrays until it enters a jitted function.

    In a turn-based game a step lasts from one turn of an agent to its next. Each slot's steps are consecutive rows
    that end at the last row, so the rows of different slots are not simultaneous. See `rollout.turns`.
    """

    obs: Num[Array, "*batch obs"]  # flattened, not normalized
    mask: Bool[Array, "*batch options"] | None  # the legal actions
    latent: Float[Array, "*batch latent"]
    context: Float[Array, "*batch contexts"]  # the contexts that are visible to the policy, not scaled
    action: Float[Array, "*batch action"]  # raw: see ActionLayout
    log_prob: Float[Array, "*batch"]
    reward: Float[Array, "*batch"]
    features: Float[Array, "*batch features"]
    next_obs: Num[Array, "*batch obs"]  # at the end of an episode, the final observation and not the reset one
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]  # never set together with `terminated`
    valid: Bool[Array, "*batch"]  # trained on: the agent is alive and controlled by TRAINED_POLICY_INDEX
    episode_step: Int[Array, "*batch"]  # the number of earlier steps in this agent episode
    earned: Float[Array, "*batch"]  # the agent episode's return up to and including this step
    final_return: Float[Array, "*batch"] | None = None  # set by learners; NaN until the agent episode ends
    policy_state: PolicyState = None  # before this step
    # Collectors set the next two fields, and replay buffers drop them.
    policy_index: Int[Array, "*batch"] | None = None
    alive: Bool[Array, "*batch"] | None = None
    # An episode's feature is sum(features) / sum(feature_weights). None stands for ones, which gives means.
    feature_weights: Float[Array, "*batch features"] | None = None
    success: Float[AnyArray, "*batch"] | None = None  # `Outcome.success`; set only in evaluation episodes
    critic_context: Float[Array, "*batch critic_contexts"] | None = None  # the contexts that only the critic observes
    # Turn-based games only: the highest `earned` among the other agents of the environment, when this step ended.
    opponent_return: Float[Array, "*batch"] | None = None

    @property
    def ended(self) -> Bool[Array, "*batch"]:
        """Whether this is the last step of the agent episode."""
        return self.terminated | self.truncated

    def get_feature_weights(self) -> Float[Array, "*batch features"]:
        if self.feature_weights is None:
            return self.features.__array_namespace__().ones_like(self.features)
        return self.feature_weights

    def take(self, indices: Int[AnyArray, "..."]) -> "Transition":
        """Gather `indices` along the first axis."""
        return take_rows(self, indices)

    def flatten(self) -> "Transition":
        """Reshape [time, slots] to [time * slots]."""
        return merge_leading_axes(self)


class PolicyInputs(NamedTuple):
    """What a behavior policy receives for each agent at one step."""

    obs: Num[Array, "batch obs"]
    latent: Float[Array, "batch latent"]
    context: Float[Array, "batch contexts"]
    mask: Bool[Array, "batch options"] | None
    policy_index: Int[Array, " batch"] | None = None  # needed only by a policy that contains several


class BehaviorPolicy(Protocol):
    """A pytree that selects the actions of a rollout."""

    @property
    def noise_size(self) -> int:
        """The number of uniform random numbers that one action consumes."""

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        """Return the all-zero state of new agent episodes, or None if the policy is stateless."""

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        """Return raw actions, their log-probabilities and the next state. `noise` is uniform in [0, 1)."""


class PolicyAssignment(NamedTuple):
    """Which policy controls each agent slot, and with which latent."""

    policy_index: Int[np.ndarray, "*slots"]
    latent: Float[np.ndarray, "*slots latent"]

    @classmethod
    def from_latents(
        cls, latents: Float[np.ndarray, "*slots latent"], policy_index: int = TRAINED_POLICY_INDEX
    ) -> "PolicyAssignment":
        """Assign every slot to one policy."""
        return cls(np.full(latents.shape[:-1], policy_index, np.int32), np.asarray(latents, np.float32))

    @classmethod
    def concatenate(cls, assignments: Sequence["PolicyAssignment"]) -> "PolicyAssignment":
        """Join `assignments` along the first axis."""
        return jax.tree.map(lambda *fields: np.concatenate(fields), *assignments)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.policy_index.shape

    def select(self, index: NumpyIndex) -> "PolicyAssignment":
        """Apply a NumPy index to the slot axes."""
        return PolicyAssignment(np.asarray(self.policy_index[index]), self.latent[index])

    def broadcast_to(self, shape: tuple[int, ...]) -> "PolicyAssignment":
        latent = np.broadcast_to(self.latent, (*shape, self.latent.shape[-1]))
        return PolicyAssignment(np.broadcast_to(self.policy_index, shape), latent)

    def reshape(self, *shape: int) -> "PolicyAssignment":
        policy_index = self.policy_index.reshape(shape)
        return PolicyAssignment(policy_index, self.latent.reshape(*policy_index.shape, self.latent.shape[-1]))

    def replace_where(self, condition: Bool[np.ndarray, "..."], other: "PolicyAssignment") -> "PolicyAssignment":
        """Take `other` where `condition` is set. The slot axes of all three broadcast."""
        policy_index = np.where(condition, other.policy_index, self.policy_index)
        return PolicyAssignment(policy_index, np.where(condition[..., None], other.latent, self.latent))


def take_rows(tree: Tree, indices: Int[AnyArray, "..."]) -> Tree:
    """Gather `indices` along the first axis of every array in `tree`."""
    return jax.tree.map(lambda field: field.at[indices].get(mode="promise_in_bounds"), tree)


def merge_leading_axes(tree: Tree) -> Tree:
    """Merge the first two axes of every array in `tree`."""
    return jax.tree.map(lambda field: field.reshape(field.shape[0] * field.shape[1], *field.shape[2:]), tree)
