"""The pure step logic that both collectors share. Except for `select_actions`, it runs on NumPy and JAX arrays."""

import jax
from jaxtyping import Array, Bool, Float, Int

from manyways.core.env import Outcome, View
from manyways.core.errors import EnvError
from manyways.core.task import Task
from manyways.core.transition import (
    TRAINED_POLICY_INDEX,
    BehaviorPolicy,
    PolicyInputs,
    PolicyState,
    Transition,
    merge_leading_axes,
)
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_trailing_dims
from manyways.policy.state import reset_policy_state
from manyways.rollout.state import AgentSlots

PolicyOutputs = tuple[Float[AnyArray, "envs agents action"], Float[AnyArray, "envs agents"], PolicyState]


def select_actions(
    policy: BehaviorPolicy, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "envs agents noise"]
) -> PolicyOutputs:
    """Call `policy.act` on arrays with leading axes [envs, agents], as one flat batch."""
    slot_shape = noise.shape[:2]
    outputs = policy.act(*merge_leading_axes((inputs, policy_state, noise)))
    return jax.tree.map(lambda field: field.reshape(*slot_shape, *field.shape[1:]), outputs)


def record_transition(
    task: Task,
    slots: AgentSlots,
    policy_outputs: PolicyOutputs,
    next_view: View,
    outcome: Outcome,
    new_latent: Float[Array, "envs agents latent"] | None,
) -> tuple[AgentSlots, Transition]:
    """Return the slots after one step, and that step's transition with `valid` set for every live agent.

    A slot whose agent episode ends takes `new_latent`, unless that is None. With a shared reward, all slots take it
    when the environment's episode is over, which is when the returned view has no live agent in it.
    """
    xp = next_view.alive.__array_namespace__()
    action, log_prob, next_policy_state = policy_outputs
    alive: Bool[Array, "envs agents"] = xp.asarray(slots.view.alive)
    env_step = slots.env_step + 1
    within_time_limit = (env_step < task.max_steps)[:, None]
    truncated_by_env = xp.zeros_like(alive) if outcome.truncated is None else outcome.truncated
    terminated = alive & (outcome.terminated | ~(next_view.alive | truncated_by_env))
    ended = terminated | (alive & (truncated_by_env | ~within_time_limit))
    continues = alive ^ ended
    reward = xp.where(alive, outcome.reward, 0)
    episode_return = slots.episode_return + reward
    transition = Transition(
        obs=slots.view.obs,
        mask=None if slots.view.mask is None else xp.asarray(slots.view.mask),
        latent=slots.latent,
        context=slots.context,
        action=xp.asarray(action),
        log_prob=xp.asarray(log_prob),
        reward=reward,
        features=xp.asarray(outcome.features),
        next_obs=next_view.obs,
        terminated=terminated,
        truncated=ended ^ terminated,
        valid=alive,
        episode_step=slots.episode_step,
        earned=episode_return,
        policy_state=slots.policy_state,
        critic_context=None if slots.critic_context is None else xp.asarray(slots.critic_context),
    )

    env_is_running = alive.any(axis=1, keepdims=True) & within_time_limit
    next_alive = next_view.alive & ~ended & env_is_running
    latent = slots.latent
    if new_latent is not None:
        takes_new_latent = ~xp.any(next_alive, axis=1, keepdims=True) if task.spec.rewards == "shared" else ended
        latent = xp.where(expand_trailing_dims(takes_new_latent, new_latent), new_latent, latent)
    next_slots = AgentSlots(
        view=View(next_view.obs, next_alive, next_view.mask),
        latent=latent,
        context=slots.context,
        episode_return=episode_return * continues,
        episode_step=(slots.episode_step + 1) * continues,
        env_step=env_step,
        policy_index=slots.policy_index,
        policy_state=reset_policy_state(next_policy_state, continues),
        critic_context=slots.critic_context,
    )
    return next_slots, transition


def get_reset_indices(time: Int[Array, ""] | int, env_step: Int[AnyArray, " envs"]) -> Int[AnyArray, " envs"]:
    """Return the row of `ResetRandomness` that starts each environment's next episode.

    It is the time at which the current episode began, or 0 if that was in an earlier rollout. It is constant during
    an episode, so the reset can be computed early, and no two episodes share it. `env_step` includes the step `time`.
    """
    return (time + 1 - env_step).clip(0, time)  # a paused environment has not taken the step


def assemble_rollout(task: Task, slots: AgentSlots, steps: Transition) -> Transition:
    """Convert recorded steps [time, envs, agents] to a rollout [time, envs * agents] with the selected features."""
    xp = steps.valid.__array_namespace__()
    policy_index = xp.broadcast_to(slots.policy_index, steps.valid.shape)
    features, feature_weights = task.select_features(steps.features, steps.next_obs, steps.ended)
    steps = steps._replace(
        features=xp.asarray(features),
        feature_weights=feature_weights,
        valid=steps.valid & (policy_index == TRAINED_POLICY_INDEX),
        policy_index=policy_index,
        alive=steps.valid,
    )
    num_steps, num_envs, num_agents = steps.valid.shape
    return jax.tree.map(lambda field: field.reshape(num_steps, num_envs * num_agents, *field.shape[3:]), steps)


def make_non_finite_error(task: Task, field: str, entry_name: str, step: int) -> EnvError:
    description = field if entry_name == field else f"{field} {entry_name!r}"
    return EnvError(f"{task.name} returned a NaN or infinite {description} at step {step} of an episode.")
