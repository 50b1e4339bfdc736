"""The optimizer of the learners, and of methods that fit their own parameters."""

from typing import NamedTuple, TypeVar

import jax
import numpy as np
import optax
from jaxtyping import ArrayLike, PyTree

ParametersT = TypeVar("ParametersT")

_ADAM_EPSILON = 1e-6


class Adam(NamedTuple):
    """Adam on the flattened parameters, so that the number of operations does not grow with the layer count."""

    max_norm: float | None = None  # clip the gradients to this global norm

    @property
    def _transformation(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.max_norm) if self.max_norm else optax.identity()
        return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=_ADAM_EPSILON)))

    def init(self, parameters: PyTree) -> optax.OptState:
        """Return the initial optimizer state as NumPy arrays, which needs no compilation."""
        shapes = jax.eval_shape(self._transformation.init, parameters)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def step(
        self, parameters: ParametersT, optimizer_state: optax.OptState, gradients: ParametersT, learning_rate: ArrayLike
    ) -> tuple[ParametersT, optax.OptState]:
        """Return the parameters and the optimizer state after one descent step."""
        updates, optimizer_state = self._transformation.update(gradients, optimizer_state)
        parameters = jax.tree.map(lambda value, update: value - learning_rate * update, parameters, updates)
        return parameters, optimizer_state
