"""The shapes and dtypes of a rollout, for sizing buffers before any memory is allocated."""

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import DTypeLike

from manyways.core.task import Task
from manyways.core.transition import Transition
from manyways.policy.policy import Policy


def get_rollout_shapes(task: Task, policy: Policy, num_steps: int, num_envs: int) -> Transition:
    """Return what a collector's `collect` returns for `policy`, with a `jax.ShapeDtypeStruct` for each array."""

    def describe_field(dtype: DTypeLike, *trailing_shape: int) -> PyTree[jax.ShapeDtypeStruct]:
        return jax.ShapeDtypeStruct((num_steps, num_envs * task.spec.agents, *trailing_shape), dtype)

    obs = describe_field(task.obs.dtype, task.obs.size)
    scalar = describe_field(np.float32)
    integer = describe_field(np.int32)
    flag = describe_field(np.bool_)
    return Transition(
        obs=obs,
        mask=describe_field(np.bool_, sum(task.actions.choices)) if task.spec.masked else None,
        latent=describe_field(np.float32, policy.spec.latents.size),
        context=describe_field(np.float32, len(task.visible)),
        action=describe_field(np.float32, task.actions.size),
        log_prob=scalar,
        reward=scalar,
        features=describe_field(np.float32, len(task.features)),
        next_obs=obs,
        terminated=flag,
        truncated=flag,
        valid=flag,
        episode_step=integer,
        earned=scalar,
        policy_state=jax.tree.map(lambda field: describe_field(field.dtype, *field.shape), policy.init_state(())),
        policy_index=integer,
        alive=flag,
        feature_weights=describe_field(np.float32, len(task.features)) if task.has_episode_features else None,
        critic_context=describe_field(np.float32, len(task.critic_contexts)) if task.critic_contexts else None,
        opponent_return=scalar if task.spec.turn_based else None,
    )
