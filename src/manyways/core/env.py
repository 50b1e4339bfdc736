"""The two environment interfaces: pure JAX functions, and a batch stepped from Python. Both have fixed agent slots."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8, UInt32

from manyways.numerics.array_types import AnyArray

if TYPE_CHECKING:  # env worker processes import this module, and must not load JAX
    import jax
    from jaxtyping import PRNGKeyArray

Context: TypeAlias = Mapping[str, AnyArray]
# A pytree whose structure the environment defines. It is what jaxtyping's PyTree means, without importing JAX.
ArrayTree: TypeAlias = Any
# For an environment with no time limit. An endless episode would never sample a new latent or finish an evaluation.
DEFAULT_MAX_STEPS = 10_000


class Range(NamedTuple):
    """The interval from which a context is sampled once per episode. With `low == high` it is a constant."""

    low: float
    high: float
    is_integer: bool = False  # sample integers only, such as a task index


@dataclass(frozen=True)
class Spec:
    """One agent's spaces, and the properties that the environment declares."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    agents: int = 1  # the number of agent slots
    max_steps: int | None = None  # the episode time limit
    features: tuple[str, ...] = ()
    contexts: Mapping[str, Range] = field(default_factory=dict)
    # Determines which policies fill the other slots when a member is evaluated. "auto" infers it from random rollouts.
    rewards: Literal["auto", "individual", "shared", "zero-sum"] = "auto"
    masked: bool = False  # views include an action mask
    noise: int = 0  # the number of uniform samples that `Env.step` consumes
    fps: float = 30.0
    # Whether `draw` accepts a linear interpolation of two consecutive states. The viewer then draws between steps.
    interpolate_frames: bool = False
    turn_based: bool = False  # views include `acting`, and `max_steps` counts the moves of all agents

    @property
    def latents_per_env(self) -> int:
        """One latent for each agent, or one for the team: a shared reward would hide a bad latent among good ones."""
        return 1 if self.rewards == "shared" else self.agents


class View(NamedTuple):
    """The agents' observations, liveness and legal actions before they act."""

    obs: ArrayTree  # [agents, ...]; for a Dict or Tuple space, a dict or tuple of such arrays
    alive: Bool[AnyArray, "*envs agents"]
    mask: Bool[AnyArray, "*envs agents options"] | None = None
    # In a turn-based game, the agent whose turn it is: at most one. `obs` and `mask` are read only for this agent,
    # and `obs` also for the agents whose episode has just ended.
    acting: Bool[AnyArray, "*envs agents"] | None = None


class Outcome(NamedTuple):
    """The result of one step for each agent. Slots that were not alive are ignored.

    In a turn-based game any live agent may receive a reward or end. An agent's `features` are read together with
    its next observation: when its next turn begins or its episode ends.
    """

    reward: Float[AnyArray, "*envs agents"]
    terminated: Bool[AnyArray, "*envs agents"]
    features: Float[AnyArray, "*envs agents features"]
    truncated: Bool[AnyArray, "*envs agents"] | None = None  # for a reason other than `spec.max_steps`
    # info["is_success"] or info["success"] of a Python environment, as 0 or 1; NaN where the step reports neither.
    success: Float[AnyArray, "*envs agents"] | None = None


class Env(ABC):
    """One env instance as pure JAX functions. The collector batches it, resets it and applies `spec.max_steps`.

    `context` holds a scalar for every name in `spec.contexts`. The episode ends when no agent is alive
    and unterminated.
    """

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @abstractmethod
    def reset(self, key: "PRNGKeyArray", context: Context) -> ArrayTree:
        """Return an initial state, which may be any pytree of arrays."""

    @abstractmethod
    def view(self, state: ArrayTree) -> View:
        """Return what the agents observe in `state`."""

    @abstractmethod
    def step(
        self, state: ArrayTree, action: ArrayTree, noise: "Float[jax.Array, ' noise']", context: Context
    ) -> tuple[ArrayTree, Outcome]:
        """Advance one step. `action` is [agents, ...] in the units of the action space.

        `noise` is [spec.noise], uniform in [0, 1). It replaces a PRNG key because sampling a rollout's
        random numbers at once is much cheaper than sampling them at each step.

        In a turn-based game, the entries of the waiting agents repeat their previous actions.
        """

    def draw(self, state: ArrayTree, context: Context) -> UInt8[np.ndarray, "height width 3"] | None:
        """Render a state of NumPy arrays as an RGB frame. Return None if rendering is unsupported."""
        return None

    def draw_together(self, episodes: Mapping[str, ArrayTree]) -> UInt8[np.ndarray, "height width 3"] | None:
        """Render labeled episodes in one RGB image. Each episode is its states, stacked on a leading time axis."""
        return None


class HostStep(NamedTuple):
    """One step of every env instance, with leading axes [num_envs, num_agents]. The caller owns the arrays."""

    view: View  # the flattened next observation, before any reset
    outcome: Outcome


class HostVectorEnv(ABC):
    """A batch of env instances stepped from Python, with no automatic reset."""

    spec: Spec
    num_envs: int

    def seed_all(self, seeds: UInt32[np.ndarray, " envs"]) -> None:  # noqa: B027 - optional hook
        """Receive a seed for every instance, before the `reset` that starts a new batch of episodes.

        Only implementations that cannot reset instances individually need this.
        """

    @abstractmethod
    def reset(
        self, env_indices: Int[np.ndarray, " count"], seeds: UInt32[np.ndarray, " count"], context: Context
    ) -> View:
        """Reset the instances in `env_indices`. Each context and the result have one entry for each of them."""

    @abstractmethod
    def step(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        """Step the `active` agents. `action` is [num_envs, num_agents, ...].

        The entries of instances with no active agent may hold any finite values.
        """

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        """Render one instance as an RGB frame. Return None if rendering is unsupported."""
        return None

    def close(self) -> None:  # noqa: B027 - optional hook
        """Release windows, threads and simulators."""
