"""The state that a collector carries from one step to the next."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from manyways.core.env import View
from manyways.core.task import Task
from manyways.core.transition import PolicyAssignment, PolicyState
from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import stored_keys


@stored_keys("action", "log_prob", "next_policy_state", "reward", "has_acted")
class PendingSteps(NamedTuple):
    """In a turn-based game, each agent's step from its latest move until its next turn."""

    action: Float[AnyArray, "envs agents action"]
    log_prob: Float[AnyArray, "envs agents"]
    next_policy_state: PolicyState
    reward: Float[AnyArray, "envs agents"]  # the sum since the move, or since the episode began
    has_acted: Bool[AnyArray, "envs agents"]


@stored_keys(
    "view",
    "latent",
    "context",
    "episode_return",
    "episode_step",
    "env_step",
    "policy_index",
    "policy_state",
    "critic_context",
    "pending",
)
class AgentSlots(NamedTuple):
    """Per-agent rollout state. The host collector holds NumPy arrays in it.

    `episode_return`, `episode_step` and `policy_state` are zero in a slot whose agent episode has ended. While a
    step is pending, they and the slot's observation and mask keep the values from before that step.
    """

    view: View
    latent: Float[Array, "envs agents latent"]
    context: Float[Array, "envs agents contexts"]  # the contexts that are visible to the policy
    episode_return: Float[Array, "envs agents"]
    episode_step: Int[Array, "envs agents"]
    env_step: Int[Array, " envs"]  # steps since the environment was reset
    policy_index: Int[Array, "envs agents"]
    policy_state: PolicyState
    critic_context: Float[AnyArray, "envs agents critic_contexts"] | None = None
    pending: PendingSteps | None = None


@stored_keys("slots", "env_state", "context")
class RolloutState(NamedTuple):
    """A Python environment holds its own state and context, so the last two fields are None for it."""

    slots: AgentSlots
    env_state: PyTree[Array] = None
    context: Float[Array, "envs all_contexts"] | None = None


def init_agent_slots(
    task: Task,
    view: View,
    contexts: Float[AnyArray, "envs all_contexts"],
    assignment: PolicyAssignment,
    policy_state: PolicyState,
) -> AgentSlots:
    """Return the slots of environments that were just reset, in the array library of `view`."""
    xp = view.alive.__array_namespace__()
    num_envs, num_agents = view.alive.shape
    pending = None
    if task.spec.turn_based:
        pending = PendingSteps(
            action=xp.zeros((num_envs, num_agents, task.actions.size), np.float32),
            log_prob=xp.zeros((num_envs, num_agents), np.float32),
            next_policy_state=policy_state,
            reward=xp.zeros((num_envs, num_agents), np.float32),
            has_acted=xp.zeros((num_envs, num_agents), bool),
        )
    return AgentSlots(
        view=view,
        latent=xp.asarray(assignment.latent),
        context=xp.asarray(get_visible_contexts(task, contexts)),
        episode_return=xp.zeros((num_envs, num_agents), np.float32),
        episode_step=xp.zeros((num_envs, num_agents), np.int32),
        env_step=xp.zeros(num_envs, np.int32),
        policy_index=xp.asarray(assignment.policy_index),
        policy_state=policy_state,
        critic_context=get_critic_contexts(task, contexts),
        pending=pending,
    )


def get_visible_contexts(
    task: Task, contexts: Float[AnyArray, "envs all_contexts"]
) -> Float[AnyArray, "envs agents contexts"]:
    return contexts[:, None, task.visible_columns].repeat(task.spec.agents, axis=1)


def get_critic_contexts(
    task: Task, contexts: Float[AnyArray, "envs all_contexts"]
) -> Float[AnyArray, "envs agents critic_contexts"] | None:
    return contexts[:, None, task.critic_columns].repeat(task.spec.agents, axis=1) if task.critic_contexts else None
