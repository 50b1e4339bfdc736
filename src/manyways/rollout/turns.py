"""The step logic of turn-based games, which both collectors share. It runs on NumPy and JAX arrays.

One environment step is one agent's move. That move begins a pending step, which sums the agent's rewards until its
next turn or the end of its episode, and then becomes one row of the rollout. A learner thus sees each agent's own
steps as consecutive rows, as in any other environment.
"""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from manyways.core.env import Outcome, View
from manyways.core.task import Task
from manyways.core.transition import Transition, Tree
from manyways.numerics.array_types import AnyArray
from manyways.numerics.tree_selection import select_where
from manyways.rollout.state import AgentSlots, PendingSteps
from manyways.rollout.step import PolicyOutputs, record_transition


def count_env_steps(task: Task, num_rows: int, is_training: bool) -> int:
    """Return the number of environment steps in a rollout. Training takes enough to fill every agent's rows."""
    return num_rows * task.spec.agents if task.spec.turn_based and is_training else num_rows


def find_running_envs(row_counts: Int[AnyArray, "envs agents"], num_rows: int) -> Bool[AnyArray, " envs"]:
    """An environment pauses until the next rollout once any of its agents has `num_rows` rows, so none is lost."""
    return row_counts.max(1) < num_rows


def take_acting_agents(slots: AgentSlots, tree: Tree) -> Tree:
    """Reduce arrays [envs, agents, ...] to [envs, 1, ...], so that the policy does not run for waiting agents."""
    agent_indices = _get_acting_flags(slots.view).argmax(1)[:, None]
    env_indices = np.arange(len(agent_indices))[:, None]
    return jax.tree.map(lambda field: field[env_indices, agent_indices], tree)


def begin_steps(slots: AgentSlots, policy_outputs: PolicyOutputs) -> PendingSteps:
    """Return `slots.pending` with the moves of the acting agents, whose `policy_outputs` are [envs, 1, ...]."""
    pending = slots.pending
    assert pending is not None
    acting = _get_acting_flags(slots.view)
    previous_outputs = (pending.action, pending.log_prob, pending.next_policy_state)
    action, log_prob, next_policy_state = select_where(acting, policy_outputs, previous_outputs)
    return PendingSteps(action, log_prob, next_policy_state, pending.reward, pending.has_acted | acting)


def record_turn(
    task: Task,
    slots: AgentSlots,
    pending: PendingSteps,
    next_view: View,
    outcome: Outcome,
    new_latent: Float[Array, "envs agents latent"] | None,
) -> tuple[AgentSlots, Transition, Bool[AnyArray, "envs agents"]]:
    """Return the slots after one move, every slot's transition, and which of those are rows of the rollout.

    An agent whose episode ends before its first move has no step. Its row is not valid, and only carries its reward.
    """
    xp = next_view.alive.__array_namespace__()
    policy_outputs = (pending.action, pending.log_prob, pending.next_policy_state)
    outcome = outcome._replace(reward=pending.reward + outcome.reward)
    stepped, transition = record_transition(task, slots, policy_outputs, next_view, outcome, new_latent)
    acting = _get_acting_flags(stepped.view._replace(acting=next_view.acting))
    is_complete = pending.has_acted & (acting | transition.ended)
    is_row = is_complete | transition.ended

    obs, mask = select_where(acting, (next_view.obs, next_view.mask), (slots.view.obs, slots.view.mask))
    episode_return, episode_step, policy_state = select_where(
        is_row,
        (stepped.episode_return, stepped.episode_step, stepped.policy_state),
        (slots.episode_return, slots.episode_step, slots.policy_state),
    )
    next_slots = stepped._replace(
        view=View(obs, stepped.view.alive, mask, acting),
        episode_return=episode_return,
        episode_step=episode_step,
        policy_state=policy_state,
        pending=pending._replace(reward=xp.where(is_row, 0, transition.reward), has_acted=pending.has_acted & ~is_row),
    )
    transition = transition._replace(
        terminated=transition.terminated & is_complete,
        truncated=transition.truncated & is_complete,
        valid=xp.asarray(is_complete),
        opponent_return=_compute_opponent_returns(transition.earned),
    )
    return next_slots, transition, is_row


def pack_rows(steps: Transition, is_row: Bool[AnyArray, "time envs agents"], num_rows: int) -> Transition:
    """Move each slot's rows to the end of the time axis, in order, and keep at most the last `num_rows` times.

    The padding comes first, so that the step after a row is the next row, or is in the next rollout.
    """
    xp = is_row.__array_namespace__()
    times = xp.argsort(is_row, axis=0, stable=True)[-num_rows:]
    _, num_envs, num_agents = is_row.shape
    indices = (times, np.arange(num_envs)[None, :, None], np.arange(num_agents)[None, None])
    packed = jax.tree.map(lambda field: field[indices], steps)
    is_padding = ~is_row[indices]
    return packed._replace(
        reward=xp.where(is_padding, 0, packed.reward),
        terminated=packed.terminated & ~is_padding,
        truncated=packed.truncated & ~is_padding,
        valid=packed.valid & ~is_padding,
        # Sums over an episode restart where `episode_step` is 0, which must not happen within a continued episode.
        episode_step=xp.where(is_padding, steps.episode_step[:1], packed.episode_step),
    )


def _get_acting_flags(view: View) -> Bool[AnyArray, "envs agents"]:
    assert view.acting is not None
    return view.acting & view.alive


def _compute_opponent_returns(returns: Float[Array, "envs agents"]) -> Float[Array, "envs agents"]:
    """Return, for each agent, the highest of the other agents' returns, or 0 if it is the only one."""
    xp = returns.__array_namespace__()
    num_agents = returns.shape[1]
    if num_agents == 1:
        return xp.zeros_like(returns)
    return xp.where(np.eye(num_agents, dtype=bool)[None], -np.inf, returns[:, None]).max(-1)
