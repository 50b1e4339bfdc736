"""Converts an inherited learner state to the units of a reward that was scaled or shifted.

A critic in the old units would give advantages that are mostly its own error, and the methods weigh their rewards by
the size of those advantages. The old policy's members lose their styles before running statistics catch up.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from manyways.core.method import Method
from manyways.core.transition import Transition
from manyways.learners.ppo import PPOState
from manyways.learners.registry import LearnerState
from manyways.learners.sac import SACState
from manyways.methods.duplex import Duplex
from manyways.numerics.running_stats import RunningMeanStd
from manyways.policy.network import Network

_TASK_COLUMN = 0
_TRACE_DECAY = 0.9  # lambda; larger values make the fit depend less on the critic's errors, and more on sampling noise
# Smaller changes are within the error of the fit, and running statistics follow them.
_MIN_SCALE_CHANGE = 2
_MIN_BIAS_PER_STD = 0.5

StepValues = Float[np.ndarray, "time slots"]


class ValueMap(NamedTuple):
    """new value = scale * old value + offset"""

    scale: float
    offset: float


def fit_value_map(steps: Transition, value: StepValues, next_value: StepValues, gamma: float) -> ValueMap | None:
    """Return the map under which the old values fit the rewards of `steps`, or None if they fit as they are.

    The advantage is linear in the map: A = trace(r) - scale * trace(V - gamma V') - offset * trace(1 - gamma). This
    solves mean(A) = 0 and cov(V, A) = 0, which is LSTD(lambda) with the features V and 1.
    """
    valid = np.asarray(steps.valid)
    if not valid.any():
        return None
    discount = gamma * ~np.asarray(steps.terminated)
    terms = np.stack([steps.reward, value - discount * next_value, 1 - discount], -1).astype(np.float64)
    trace_decay = gamma * _TRACE_DECAY * (valid & ~np.asarray(steps.ended))
    for time in reversed(range(len(terms) - 1)):
        terms[time] += trace_decay[time, :, None] * terms[time + 1]
    rewards, implied_rewards, leaks = terms[valid].T
    # With gamma = 1 and no termination, no offset changes the advantages.
    offset_per_bias = 1 / leaks.mean() if leaks.any() else 0.0

    if np.ptp(np.asarray(steps.reward)[valid]) == 0:
        # Constant values fit a constant reward exactly, so the fit would discard the critic.
        is_reward_predicted = abs(implied_rewards.mean()) > implied_rewards.std()
        scale = rewards.mean() / implied_rewards.mean() if is_reward_predicted else 1.0
    else:
        centered_value = value[valid] - value[valid].mean(dtype=np.float64)
        reward_covariance, implied_covariance = (
            centered_value @ (term - offset_per_bias * term.mean() * leaks) for term in (rewards, implied_rewards)
        )
        scale = reward_covariance / implied_covariance if implied_covariance else 1.0
    if scale <= 0 or 1 / _MIN_SCALE_CHANGE < scale < _MIN_SCALE_CHANGE:
        scale = 1.0
    advantages = rewards - scale * implied_rewards
    offset = offset_per_bias * advantages.mean()
    if scale == 1 and abs(advantages.mean()) <= _MIN_BIAS_PER_STD * (advantages - offset * leaks).std():
        return None
    return ValueMap(float(scale), float(offset))


def convert_reward_units(state: LearnerState, method: Method, value_map: ValueMap, gamma: float) -> LearnerState:
    """Return `state` as it would be after training on scale * reward + (1 - gamma) * offset."""
    scale, offset = value_map
    reward_shift = (1 - gamma) * offset
    state = state._replace(
        advantages=_map_task_statistics(state.advantages, scale, 0),
        method_state=_convert_method_state(state.method_state, method, scale, reward_shift),
    )
    if isinstance(state, PPOState):
        return state._replace(returns=_map_task_statistics(state.returns, scale, offset))
    return _convert_sac_critics(state, value_map, reward_shift)


def _convert_method_state(method_state: PyTree, method: Method, scale: float, reward_shift: float) -> PyTree:
    if not isinstance(method, Duplex):
        return method_state
    return method_state._replace(
        reward_statistics=_map_task_statistics(method_state.reward_statistics, scale, reward_shift),
        chi=method_state.chi * np.float32(1 if method.factor == "fixed" else scale),
    )


def _convert_sac_critics(state: SACState, value_map: ValueMap, reward_shift: float) -> SACState:
    """SAC's critics and temperature are in units of the root mean square reward."""
    rewards = _map_task_statistics(state.rewards, value_map.scale, reward_shift)
    old_unit, new_unit = (
        float(np.sqrt(moments.variance + moments.mean**2)[_TASK_COLUMN]) or 1.0 for moments in (state.rewards, rewards)
    )
    factor = value_map.scale * old_unit / new_unit
    map_output = partial(_map_task_output, scale=factor, offset=value_map.offset / new_unit)
    critics = state.critics._replace(
        networks=(map_output(state.critics.networks[0]), map_output(state.critics.networks[1])),
        target_networks=(map_output(state.critics.target_networks[0]), map_output(state.critics.target_networks[1])),
    )
    log_temperature = state.log_temperature + np.log(np.float32(factor))
    return state._replace(rewards=rewards, critics=critics, log_temperature=log_temperature)


def _map_task_statistics(statistics: RunningMeanStd, scale: float, offset: float) -> RunningMeanStd:
    mean = jnp.asarray(statistics.mean).at[_TASK_COLUMN].multiply(scale).at[_TASK_COLUMN].add(offset)
    variance = jnp.asarray(statistics.variance).at[_TASK_COLUMN].multiply(scale**2)
    return statistics._replace(mean=mean, variance=variance)


def _map_task_output(network: Network, scale: float, offset: float) -> Network:
    """Return a critic whose task column is scale * the old one + offset."""
    column_count = len(network.head.bias)
    task_columns = slice(_TASK_COLUMN, None, column_count)  # a modulation has one set of columns for each half-axis

    def get_output_parameters(network: Network) -> list[PyTree]:
        parameters = [network.head.weight, network.head.bias]
        if network.modulation is not None:
            parameters += [network.modulation.head_weight, network.modulation.head_bias]
        return parameters

    weight, bias, *others = (
        jnp.asarray(parameter).at[..., task_columns].multiply(scale) for parameter in get_output_parameters(network)
    )
    mapped: Network = eqx.tree_at(get_output_parameters, network, [weight, bias.at[_TASK_COLUMN].add(offset), *others])
    return mapped
