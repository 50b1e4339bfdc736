"""The base class of DIAYN, DIAYN* and SMERL: a bonus from a discriminator that predicts the latent."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from manyways.core.binned_means import scale_context
from manyways.core.method import Lens, Method, RunProperties, Setup
from manyways.core.transition import Transition
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import masked_mean
from manyways.numerics.optimizers import Adam
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.network import Network, NetworkSettings


@stored_keys("network", "optimizer_state", "score")
class DiscriminatorState(NamedTuple):
    network: Network
    optimizer_state: optax.OptState
    score: Float[AnyArray, ""]  # the mean over the last batch


class DiscriminatorMethod(Method):
    """reward = task reward + coefficient * bonus, where the bonus is derived from the score of a discriminator q."""

    coefficient: float = Field(0.05, ge=0)
    sees: Literal["observation", "features"] = "observation"  # the discriminator's input
    width: int = Field(64, ge=1, le=4096)
    learning_rate: float = Field(1e-3, gt=0)

    def get_default_arguments(self, run: RunProperties) -> dict[str, Any]:
        return {"sees": "features" if run.has_selected_features else "observation"}

    def compute_score(
        self, prediction: Float[Array, "batch latent"], latent: Float[AnyArray, "batch latent"]
    ) -> Float[Array, " batch"]:
        """Return the discriminator's objective: log q(z | s) + log k, for k one-hot latents."""
        return (jax.nn.log_softmax(prediction) * latent).sum(-1) + math.log(latent.shape[-1])

    def compute_bonus(self, score: Float[Array, " batch"], batch: Transition, lens: Lens) -> Float[Array, " batch"]:
        return score

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> DiscriminatorState:
        input_size = obs_size if self.sees == "observation" else setup.features
        settings = NetworkSettings(kind="concatenation", width=self.width)
        network = Network(settings, input_size, len(setup.contexts), setup.latents.size, rng, critic=True)
        return DiscriminatorState(network, Adam().init(network), np.zeros((), np.float32))

    def fit(self, state: DiscriminatorState, batch: Transition, lens: Lens, key: PRNGKeyArray) -> DiscriminatorState:
        def compute_loss(network: Network) -> Float[Array, ""]:
            return -masked_mean(self._score_batch(network, batch, lens), batch.valid)

        loss, gradients = jax.value_and_grad(compute_loss)(state.network)
        network, optimizer_state = Adam().step(state.network, state.optimizer_state, gradients, self.learning_rate)
        return DiscriminatorState(network, optimizer_state, -loss)

    def rewards(self, state: DiscriminatorState, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        bonus = self.compute_bonus(self._score_batch(state.network, batch, lens), batch, lens)
        return {"task": batch.reward + self.coefficient * bonus}

    def metrics(self, state: DiscriminatorState, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        return {"discriminator": state.score}

    def _score_batch(self, network: Network, batch: Transition, lens: Lens) -> Float[Array, " batch"]:
        inputs = lens.observations(batch) if self.sees == "observation" else lens.features(batch)
        prediction = network(inputs, jnp.asarray(scale_context(batch.context, lens.setup.contexts)))
        return self.compute_score(prediction, batch.latent)
