"""The interface of a rollout collector, and the choice of collector for a task."""

from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, UInt8, UInt32

from manyways.core.latents import LatentSpace, PositiveShares
from manyways.core.task import Task
from manyways.core.transition import BehaviorPolicy, PolicyAssignment, Transition
from manyways.numerics.devices import ONE_DEVICE, Devices
from manyways.rollout.host_collector import HostCollector
from manyways.rollout.jax_collector import JaxCollector
from manyways.rollout.randomness import Seed
from manyways.rollout.state import RolloutState


class RolloutCollector(Protocol):
    num_envs: int
    resumable: bool  # whether a RolloutState holds the complete state of the environments

    def start(
        self,
        policy: BehaviorPolicy,
        seeds: UInt32[np.ndarray, " envs"],
        contexts: Float[np.ndarray, "envs contexts"],
        assignment: PolicyAssignment,
        active: Bool[np.ndarray, " envs"],
    ) -> RolloutState:
        """Reset the environments marked in `active`. `assignment` has shape [envs, agents]."""

    def collect(
        self, state: RolloutState, policy: BehaviorPolicy, seed: Seed, positive_shares: PositiveShares = None, /
    ) -> tuple[RolloutState, Transition]:
        """Return the next state, and the transitions of every agent slot as [time, envs * agents]."""

    def has_live_agents(self, state: RolloutState, /) -> bool: ...

    def render(self, state: RolloutState, /) -> UInt8[np.ndarray, "height width 3"] | None:
        """Render the first environment. Return None if it does not support rendering."""

    def close(self) -> None: ...


def make_collector(
    task: Task,
    num_envs: int,
    num_steps: int,
    latents: LatentSpace | None,
    devices: Devices = ONE_DEVICE,
    *,
    max_instances: int | None = None,
) -> RolloutCollector:
    """Make a collector that takes `num_steps` steps in each call.

    Args:
        latents: the space from which each new agent episode samples its latent, after an automatic reset. With
            None, each environment runs one episode and is not reset.
        max_instances: open at most this many instances of a Python environment. They receive the same random
            numbers as the first instances of a collector that opens all `num_envs`.
    """
    factory = task.env_factory
    if factory.jax_env is not None:
        return JaxCollector(task, factory.jax_env, num_envs, num_steps, latents, devices=devices)
    num_envs = factory.fixed_num_envs or num_envs
    env = factory.open(min(num_envs, max_instances or num_envs))
    return HostCollector(task, env, num_steps, latents, sampled_num_envs=num_envs)
