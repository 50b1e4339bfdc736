"""The memory of a recurrent policy."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from manyways.core.transition import PolicyState
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_leading_dims
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.frame_stack import FrameStackState
from manyways.policy.layers import HIDDEN_GAIN, Dense, Rng

# In steps. With long time constants from the start, a cue reaches the decision that it explains.
_INITIAL_TIME_CONSTANT_BOUNDS = (2, 256)


@stored_keys("frames", "hidden")
class RecurrentState(NamedTuple):
    frames: FrameStackState | None  # None without `history`
    hidden: Float[AnyArray, "*batch width"]


def split_state(policy_state: PolicyState) -> tuple[FrameStackState | None, Float[AnyArray, "*batch width"] | None]:
    """Return the stacked frames and the recurrent state. A feed-forward policy's state is only its frames."""
    return policy_state if isinstance(policy_state, RecurrentState) else (policy_state, None)


def join_state(frames: FrameStackState | None, hidden: Float[AnyArray, "*batch width"] | None) -> PolicyState:
    return frames if hidden is None else RecurrentState(frames, hidden)


@stored_keys("input_layer", "gate_layer", "gate_bias")
class RecurrentCell(eqx.Module):
    """A minimal gated recurrent unit (minGRU; Feng et al., 2024) on a hidden layer e_t = tanh(W x_t):

        z_t = sigmoid(W_z e_t + b);  h_t = (1 - z_t) h_t-1 + z_t W_c e_t

    The gate does not read h_t-1, so the matrix products of a sequence run as one batch, and only the elementwise
    recurrence is sequential.
    """

    input_layer: Dense
    gate_layer: Dense  # W_z and W_c
    gate_bias: Float[AnyArray, " width"]

    def __init__(self, input_size: int, width: int, rng: Rng) -> None:
        self.input_layer = Dense(input_size, width, rng, HIDDEN_GAIN)
        self.gate_layer = Dense(width, 2 * width, rng, HIDDEN_GAIN)
        self.gate_bias = -np.log(np.geomspace(*_INITIAL_TIME_CONSTANT_BOUNDS, width) - 1).astype(np.float32)

    def step(
        self, inputs: Float[Array, "*batch inputs"], hidden: Float[AnyArray, "*batch width"]
    ) -> Float[Array, "*batch width"]:
        decay, update = self._compute_coefficients(inputs)
        return decay * hidden + update

    def unroll(
        self,
        inputs: Float[Array, "time sequences inputs"],
        stored_hidden: Float[AnyArray, "time sequences width"],
        valid: Bool[Array, "time sequences"],
        is_episode_start: Bool[Array, "time sequences"],
    ) -> Float[Array, "time sequences width"]:
        """Return the state after each step. A step that is not `valid` leaves it unchanged.

        A sequence starts from the `stored_hidden` of its first valid step, and again at each episode start.
        """
        decay, update = self._compute_coefficients(inputs)
        restarts = (is_episode_start | (valid.cumsum(0) == 1))[..., None]
        update = jnp.where(valid[..., None], update + jnp.where(restarts, decay * stored_hidden, 0), 0)
        decay = jnp.where(valid[..., None], jnp.where(restarts, 0, decay), 1)

        def advance(hidden: Array, coefficients: tuple[Array, Array]) -> tuple[Array, Array]:
            decay_t, update_t = coefficients
            hidden = decay_t * hidden + update_t
            return hidden, hidden

        return jax.lax.scan(advance, jnp.zeros_like(update[0]), (decay, update))[1]

    def _compute_coefficients(
        self, inputs: Float[Array, "*batch inputs"]
    ) -> tuple[Float[Array, "*batch width"], Float[Array, "*batch width"]]:
        """Return a_t and b_t of h_t = a_t h_t-1 + b_t."""
        gate_logit, candidate = jnp.split(self.gate_layer(jnp.tanh(self.input_layer(inputs))), 2, -1)
        # The sigmoid, from a primitive that every export format has.
        gate = 0.5 + 0.5 * jnp.tanh(0.5 * (gate_logit + expand_leading_dims(self.gate_bias, gate_logit)))
        return 1 - gate, gate * candidate
