"""Conditions an MLP on a latent in the unit ball, with separate parameters for each end of each axis."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.latents import split_half_axes
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_leading_dims
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.layers import Rng

_CRITIC_SHIFT_STD = 0.2  # lets the critic tell latents apart from the first update

Tree = TypeVar("Tree")


@stored_keys("scales", "shifts", "head_weight", "head_bias")
class Modulation(eqx.Module):
    """With the gates e of `compute_gates`, each layer's pre-activation u becomes u (1 + e S) + e B (FiLM), and each
    gate k adds e_k (h W_k + b_k) to the output.

    The actor's parameters start at 0, so all latents start as one policy. The cost grows linearly with the number of
    axes.
    """

    scales: list[Float[AnyArray, "gates width"]]
    shifts: list[Float[AnyArray, "gates width"]]
    head_weight: Float[AnyArray, "width gates*outputs"]
    head_bias: Float[AnyArray, " gates*outputs"]

    def __init__(self, latent_size: int, width: int, depth: int, output_size: int, rng: Rng, *, critic: bool) -> None:
        shape = (2 * latent_size + 1, width)
        self.scales = [np.zeros(shape, np.float32) for _ in range(depth)]
        self.shifts = [np.zeros(shape, np.float32) for _ in range(depth)]
        if critic and rng is not None:
            self.shifts[0] = rng.normal(0, _CRITIC_SHIFT_STD, shape).astype(np.float32)
        self.head_weight = np.zeros((width, shape[0] * output_size), np.float32)
        self.head_bias = np.zeros(shape[0] * output_size, np.float32)

    def modulate(
        self, layer_index: int, values: Float[Array, "*#batch width"], gates: Float[Array, "*#batch gates"]
    ) -> Float[Array, "*batch width"]:
        return values * (1 + gates @ self.scales[layer_index]) + gates @ self.shifts[layer_index]

    def compute_output_shift(
        self, hidden: Float[Array, "*batch width"], gates: Float[Array, "*#batch gates"]
    ) -> Float[Array, "*batch outputs"]:
        outputs = hidden @ self.head_weight + expand_leading_dims(self.head_bias, hidden)
        return (outputs.reshape(*hidden.shape[:-1], gates.shape[-1], -1) * gates[..., None]).sum(-2)


def compute_gates(latent: Float[Array, "*batch latent"]) -> Float[Array, "*batch gates"]:
    """Return [max(z, 0), max(-z, 0), max(1 - sum|z|, 0)].

    The last gate gives the anchor parameters of its own, since the shared ones follow the majority of the latents.
    """
    half_axes = split_half_axes(latent)
    return jnp.concatenate([half_axes, jnp.maximum(1 - half_axes.sum(-1, keepdims=True), 0)], -1)


def decay_modulation(tree: Tree, decay: float, learning_rate: Float[Array, ""]) -> Tree:
    """Apply decoupled weight decay to each `Modulation` in `tree`.

    An axis end's parameters get few samples, but Adam moves them as fast as the others. Without decay they drift, and
    the end loses quality without gaining a style.
    """
    if not decay:
        return tree

    def is_modulation(node: object) -> bool:
        return isinstance(node, Modulation)

    def decay_node(node: object) -> object:
        return jax.tree.map(lambda value: value * (1 - decay * learning_rate), node) if is_modulation(node) else node

    return jax.tree.map(decay_node, tree, is_leaf=is_modulation)
