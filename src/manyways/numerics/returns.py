"""Advantages, episode returns and normalized returns."""

from collections.abc import Callable
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_trailing_dims
from manyways.numerics.devices import is_cpu_backend

ArrayT = TypeVar("ArrayT", bound=AnyArray)

_GPU_SCAN_UNROLL = 32


def compute_gae(
    reward: Float[AnyArray, "time ..."],
    value: Float[AnyArray, "time ..."],
    next_value: Float[AnyArray, "time ..."],
    terminated: Bool[AnyArray, " time *batch"],
    ended: Bool[AnyArray, " time *batch"],
    gamma: float,
    gae_lambda: float,
) -> Float[Array, "time ..."]:
    """Compute generalized advantage estimates along the time axis.

        delta_t = r_t + gamma (1 - terminated_t) V(s'_t) - V(s_t)
        A_t = delta_t + gamma lambda (1 - ended_t) A_{t+1}

    Args:
        reward: r_t.
        value: V(s_t).
        next_value: V(s'_t), at the next observation before any reset.
        terminated: The episode reached a terminal state, so `next_value` is not bootstrapped.
        ended: The episode terminated or was truncated, so later advantages do not propagate.
        gamma: The discount factor.
        gae_lambda: The trace decay.
    """
    bootstrap = jnp.where(expand_trailing_dims(terminated, reward), 0, next_value)
    delta = reward + gamma * bootstrap - value

    def compute_advantage(next_advantage: Array, delta_t: Array, ended_t: Array) -> Array:
        trace = jnp.where(expand_trailing_dims(ended_t, next_advantage), 0, next_advantage)
        return delta_t + gamma * gae_lambda * trace

    return _scan_backward(compute_advantage, jnp.zeros_like(delta[0]), delta, ended)


def backfill_episode_returns(
    cumulative_reward: Float[AnyArray, " time *batch"], ended: Bool[AnyArray, " time *batch"]
) -> Float[Array, " time *batch"]:
    """Return, for each step, the final return of its episode, or NaN if the episode has not ended."""

    def select_return(next_return: Array, cumulative_reward_t: Array, ended_t: Array) -> Array:
        return jnp.where(ended_t, cumulative_reward_t, next_return)

    return _scan_backward(select_return, jnp.full_like(cumulative_reward[0], jnp.nan), cumulative_reward, ended)


def _scan_backward(
    recurrence: Callable[[Array, Array, Array], Array], final: Array, values: AnyArray, ended: AnyArray
) -> Array:
    """Compute y_t = recurrence(y_{t+1}, values_t, ended_t) for every t, starting from `final`."""

    def step(carry: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        result = recurrence(carry, *inputs)
        return result, result

    unroll = 1 if is_cpu_backend() else _GPU_SCAN_UNROLL
    _, results = jax.lax.scan(step, final, (jnp.asarray(values), jnp.asarray(ended)), reverse=True, unroll=unroll)
    return results


@overload
def compute_quality(returns: float, random_return: float, anchor_return: float) -> float: ...
@overload
def compute_quality(returns: ArrayT, random_return: ArrayT | float, anchor_return: ArrayT | float) -> ArrayT: ...
def compute_quality(
    returns: AnyArray | float, random_return: AnyArray | float, anchor_return: AnyArray | float
) -> AnyArray | float:
    """Normalize `returns` so that the random policy scores 0 and the anchor scores 1."""
    return (returns - random_return) / (anchor_return - random_return)
