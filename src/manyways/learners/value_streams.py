"""The task's value stream and a method's own, laid out as the columns of one critic output."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, Shaped

from manyways.core.errors import InputError, make_unknown_name_error
from manyways.core.method import TASK, Lens, Method, Setup, Stream, TrainingStatistics
from manyways.core.transition import Transition
from manyways.numerics.array_types import AnyArray
from manyways.policy.policy import Policy

ValueFunction = Callable[[Transition, Float[Array, "batch latent"]], Float[Array, "batch columns"]]


class ValueStreams:
    def __init__(self, method: Method, setup: Setup) -> None:
        self.method = method
        self.setup = setup
        self.streams = (TASK, *method.streams(setup))
        self.columns: dict[str, slice] = {}
        self.width = 0
        for stream in self.streams:
            self.columns[stream.name] = slice(self.width, self.width + stream.width)
            self.width += stream.width

    def map_columns(self, function: Callable[[Stream], float]) -> Shaped[np.ndarray, "1 columns"]:
        """Return `function(stream)` for the stream of each column."""
        values = [function(stream) for stream in self.streams]
        return np.repeat(values, [stream.width for stream in self.streams])[None]

    def compute_rewards(self, method_state: PyTree, batch: Transition, lens: Lens) -> Float[Array, "batch columns"]:
        rewards = {TASK.name: batch.reward, **self.method.rewards(method_state, batch, lens)}
        self._check_stream_names(rewards)
        if missing := [name for name in self.columns if name not in rewards]:
            raise InputError(f"{type(self.method).__name__}.rewards returns no value for its stream {missing[0]!r}.")
        batch_size = len(batch.reward)
        return jnp.concatenate([rewards[stream.name].reshape(batch_size, stream.width) for stream in self.streams], -1)

    def compute_weights(self, method_state: PyTree, batch: Transition, lens: Lens) -> Float[Array, "batch columns"]:
        weights: Mapping[str, ArrayLike] = {TASK.name: 1.0, **self.method.weights(method_state, batch, lens)}
        self._check_stream_names(weights)
        columns = []
        for stream in self.streams:
            weight = jnp.asarray(weights.get(stream.name, 0.0))
            weight = weight if weight.ndim == 2 else weight.reshape(-1, 1)
            columns.append(jnp.broadcast_to(weight, (len(batch.reward), stream.width)))
        return jnp.concatenate(columns, -1)

    def build_lens(
        self,
        policy: Policy,
        statistics: TrainingStatistics,
        advantage_std: Float[Array, " columns"],
        value_function: ValueFunction,
    ) -> Lens:
        def compute_values_by_name(
            batch: Transition, latent: Float[AnyArray, "batch latent"]
        ) -> dict[str, Float[Array, "batch width"]]:
            values = value_function(batch, jnp.asarray(latent))
            return {name: values[..., columns] for name, columns in self.columns.items()}

        return Lens(
            setup=self.setup,
            standing=statistics,
            spreads={name: advantage_std[columns.start] for name, columns in self.columns.items()},
            column_stds={name: advantage_std[columns] for name, columns in self.columns.items()},
            distribution=lambda batch, latent: policy.compute_distribution(batch, jnp.asarray(latent)),
            values=compute_values_by_name,
            observations=lambda batch: policy.normalize_observations(policy.advance_batch(batch)),
        )

    def _check_stream_names(self, values: Mapping[str, object]) -> None:
        for name in values:
            if name not in self.columns:
                raise make_unknown_name_error("stream", name, self.columns)
