"""One episode that advances a step at a time, with latents and a person's actions that may change at any step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Num, PyTree

from manyways.core.env import HostVectorEnv, View
from manyways.core.errors import EnvError
from manyways.core.task import Task
from manyways.numerics.array_types import AnyArray
from manyways.policy.policy import Policy


class AgentSettings(NamedTuple):
    latents: Float[AnyArray, "agents latent"]
    handicaps: Float[AnyArray, " agents"]  # 0 is full skill
    is_deterministic: Bool[AnyArray, " agents"]
    is_human: Bool[AnyArray, " agents"]


class StepResult(NamedTuple):
    rewards: Float[np.ndarray, " agents"]
    feature_values: Float[np.ndarray, "agents features"]
    feature_weights: Float[np.ndarray, "agents features"] | None
    has_features: Bool[np.ndarray, " agents"]


class LiveEpisode:
    """Resets the first instance of `envs`, and steps it. Any other instances stay inactive.

    Args:
        contexts: the value of every context, in the order of `task.ranges`.
    """

    def __init__(
        self,
        task: Task,
        envs: HostVectorEnv,
        contexts: Float[np.ndarray, " contexts"],
        rng: np.random.Generator,
        memory_size: int,
    ) -> None:
        self._task = task
        self._envs = envs
        self._rng = rng
        num_agents = task.spec.agents
        seeds = rng.integers(2**32, size=envs.num_envs, dtype=np.uint32)
        envs.seed_all(seeds)
        view = envs.reset(np.zeros(1, int), seeds[:1], task.context_to_dict(contexts[None]))
        self._view: View = _take_first_instance(view)
        self._context = np.tile(contexts[task.visible_columns], (num_agents, 1))
        self._memory = np.zeros((num_agents, memory_size), np.float32)
        self._actions = np.zeros((num_agents, task.actions.size), np.float32)
        self._has_acted = np.zeros(num_agents, bool)
        self.step_count = 0

    @property
    def is_over(self) -> bool:
        return not self._view.alive.any()

    @property
    def is_acting(self) -> Bool[np.ndarray, " agents"]:
        """Which agents choose an action for the next step."""
        view = self._view
        return np.asarray(view.alive if view.acting is None else view.alive & view.acting)

    def get_mask(self, agent_index: int) -> Bool[np.ndarray, " options"] | None:
        return None if self._view.mask is None else np.asarray(self._view.mask[agent_index])

    def step(
        self, policy: Policy, settings: AgentSettings, human_action: Float[np.ndarray, " action"] | None
    ) -> StepResult:
        task = self._task
        alive = np.asarray(self._view.alive)
        acting = self.is_acting
        self._choose_actions(policy, settings, human_action)
        actions = np.broadcast_to(self._actions, (self._envs.num_envs, *self._actions.shape))
        active = alive & (np.arange(self._envs.num_envs) == 0)[:, None]
        view, outcome = _take_first_instance(self._envs.step(task.actions.decode(actions), active))
        self.step_count += 1
        if not np.isfinite(view.obs[alive]).all():
            raise EnvError(f"{task.name} returned a NaN or infinite observation at step {self.step_count}.")

        is_within_time_limit = self.step_count < task.max_steps
        is_truncated = np.zeros_like(alive) if outcome.truncated is None else outcome.truncated
        ended = alive & (outcome.terminated | is_truncated | ~view.alive | (not is_within_time_limit))
        self._view = view._replace(alive=view.alive & ~ended & is_within_time_limit)
        self._has_acted |= acting
        # In a turn-based game, the features of a move arrive with that agent's next observation.
        has_features = self._has_acted & (ended | self.is_acting) if task.spec.turn_based else alive
        self._has_acted &= ~ended
        self._memory[ended] = 0
        values, weights = task.select_features(outcome.features, view.obs, ended)
        return StepResult(np.where(alive, outcome.reward, 0), values, weights, has_features)

    def _choose_actions(
        self, policy: Policy, settings: AgentSettings, human_action: Float[np.ndarray, " action"] | None
    ) -> None:
        """Update the action and memory of the acting agents. The others repeat their previous actions."""
        acting = self.is_acting
        noise = self._rng.random((len(acting), policy.noise_size), np.float32)
        actions, memory = _compute_actions(
            policy,
            settings,
            self._view.obs,
            self._view.mask,
            self._context,
            self._memory,
            noise,
            self._actions[0] if human_action is None else human_action,
        )
        self._actions[acting] = np.asarray(actions)[acting]
        self._memory[acting] = np.asarray(memory)[acting]


@jax.jit
def _compute_actions(
    policy: Policy,
    settings: AgentSettings,
    obs: Num[Array, "agents obs"],
    mask: Bool[Array, "agents options"] | None,
    context: Float[Array, "agents contexts"],
    memory: Float[Array, "agents memory"],
    noise: Float[Array, "agents noise"],
    human_action: Float[Array, " action"],
) -> tuple[Float[Array, "agents action"], Float[Array, "agents memory"]]:
    distribution, update_memory = policy.compute_memory_step(obs, memory, jnp.asarray(settings.latents), context, mask)
    sampled_actions, _ = distribution.with_handicap(jnp.asarray(settings.handicaps)).sample(noise)
    actions = jnp.where(settings.is_deterministic[:, None], distribution.mode(), sampled_actions)
    actions = jnp.where(settings.is_human[:, None], human_action[None], actions)
    return actions, update_memory(actions)


def _take_first_instance(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda field: np.asarray(field)[0], batch)
