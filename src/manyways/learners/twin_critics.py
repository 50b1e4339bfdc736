"""SAC's two Q networks."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from manyways.core.transition import Transition
from manyways.learners.value_streams import ValueStreams
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.network import Network
from manyways.policy.policy import Policy

TwinNetworks = tuple[Network, Network]


@stored_keys("networks", "target_networks", "optimizer_state")
class TwinCritics(NamedTuple):
    networks: TwinNetworks
    target_networks: TwinNetworks
    optimizer_state: optax.OptState


def predict_q_values(networks: TwinNetworks, policy: Policy, batch: Transition) -> list[Float[Array, "batch columns"]]:
    """Return each network's Q(obs, action)."""
    inputs = jnp.concatenate([policy.compute_network_inputs(batch), batch.action], -1)
    return [network(inputs, batch.latent) for network in networks]


def compute_policy_q_values(
    networks: TwinNetworks, streams: ValueStreams, policy: Policy, batch: Transition, noise: Float[Array, "batch noise"]
) -> tuple[Float[Array, "batch columns"], Float[Array, " batch"]]:
    """Return Q(obs, a) and log pi(a | obs), for an action a that `policy` samples with `noise`.

    Q is the minimum or the mean of the two networks, as each stream's `twins` says.
    """
    action, log_prob = policy.compute_distribution(batch, batch.latent).sample(noise)
    first, second = predict_q_values(networks, policy, batch._replace(action=action))
    uses_minimum = streams.map_columns(lambda stream: stream.twins == "min")
    return jnp.where(uses_minimum, jnp.minimum(first, second), (first + second) / 2), log_prob
