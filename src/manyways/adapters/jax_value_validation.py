"""Validation of a compiled environment's values, in a few random episodes. The collector checks only finiteness."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from manyways.adapters.third_party_base import ThirdPartyJaxEnv
from manyways.core.env import Env, View
from manyways.core.errors import wrap_env_errors
from manyways.core.space_layout import is_image_space
from manyways.core.task import Task
from manyways.policy.distribution import get_noise_size
from manyways.policy.random_policy import sample_random_action

_EPISODE_COUNT = 4
_MAX_STEPS = 256
_MAX_OBSERVATION_VALUES = 2**24


def validate_jax_values(task: Task, env: Env) -> None:
    """Raise EnvError for an observation that flattening would change, or a mask that is not a set of legal actions."""
    has_integer_leaf = any(
        isinstance(space, spaces.Discrete | spaces.MultiDiscrete) or is_image_space(space)
        for _, space in task.obs.parts
    )
    has_own_masks = task.spec.masked and not isinstance(env, ThirdPartyJaxEnv)
    if not has_integer_leaf and not has_own_masks:
        return
    affordable_steps = _MAX_OBSERVATION_VALUES // (_EPISODE_COUNT * task.spec.agents * task.obs.size)
    step_count = max(min(task.max_steps, _MAX_STEPS, affordable_steps), 1)
    run_episodes = jax.jit(jax.vmap(partial(_run_random_episode, task, env, step_count)))
    views, is_acting = jax.device_get(run_episodes(jax.random.split(jax.random.key(0), _EPISODE_COUNT)))
    if not is_acting.any():
        return  # the evaluator reports an episode with no live agent
    with wrap_env_errors(task.name, "view"):
        task.obs.flatten_host_batch(jax.tree.map(lambda leaf: leaf[is_acting], views.obs))
        if has_own_masks:
            for mask in np.unique(views.mask[is_acting], axis=0):
                task.actions.flatten_mask(mask)


def _run_random_episode(
    task: Task, env: Env, step_count: int, key: PRNGKeyArray
) -> tuple[View, Bool[Array, "time agents"]]:
    """Return the view before each step, and which agents act on it."""
    context_key, reset_key, steps_key = jax.random.split(key, 3)
    context = task.context_to_dict(task.sample_contexts(context_key, ()))

    def step(carry: PyTree, step_key: PRNGKeyArray) -> PyTree:
        state, has_ended = carry
        view = env.view(state)
        action_key, noise_key = jax.random.split(step_key)
        noise = jax.random.uniform(action_key, (task.spec.agents, get_noise_size(task.actions)))
        mask = None if view.mask is None else jnp.asarray(view.mask, bool)
        action = task.actions.decode(sample_random_action(task.actions, mask, noise))
        state, outcome = env.step(state, action, jax.random.uniform(noise_key, (task.spec.noise,)), context)
        is_alive = view.alive & ~has_ended
        ended = outcome.terminated if outcome.truncated is None else outcome.terminated | outcome.truncated
        has_ended = has_ended | (is_alive & ended) | ~is_alive.any()
        return (state, has_ended), (view, is_alive if view.acting is None else is_alive & view.acting)

    initial_carry = (env.reset(reset_key, context), jnp.zeros(task.spec.agents, bool))
    return jax.lax.scan(step, initial_carry, jax.random.split(steps_key, step_count))[1]
