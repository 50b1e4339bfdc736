"""Running mean and variance, for standardizing observations, features and advantages."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON, expand_leading_dims, masked_mean
from manyways.numerics.stored_keys import stored_keys

_RELATIVE_ROUNDING_ERROR = 1e-5  # of a float32 mean
_MAX_Z_SCORE = 10
_OUTLIER_GROUP_COUNT = 8
_STDS_PER_WIDTH = 6
# A value this far out, in a batch of 4,096, adds about a quarter to the variance.
_MAX_WIDTHS_OUTSIDE = 5
_MAX_SPIKE_WIDTHS_OUTSIDE = 100


@stored_keys("count", "mean", "variance")
class RunningMeanStd(NamedTuple):
    """A running mean and variance for each column."""

    count: Float[AnyArray, ""]  # type: ignore[assignment]  # shadows tuple.count
    mean: Float[AnyArray, " size"]
    variance: Float[AnyArray, " size"]

    @classmethod
    def initialize(cls, size: int) -> "RunningMeanStd":
        return cls(np.zeros((), np.float32), np.zeros(size, np.float32), np.zeros(size, np.float32))

    def update(
        self, values: Shaped[AnyArray, "*batch size"], valid: Bool[AnyArray, "*batch"], decay: float = 1.0
    ) -> "RunningMeanStd":
        """Merge the `valid` entries of `values`, after multiplying the weight of earlier data by `decay`."""
        values = values.astype(jnp.float32)
        batch_mean = masked_mean(values, valid)
        batch_variance = masked_mean((values - expand_leading_dims(batch_mean, values)) ** 2, valid)
        count = decay * self.count + valid.sum()
        batch_weight = valid.sum() / jnp.maximum(count, EPSILON)
        delta = batch_mean - self.mean
        pooled_variance = self.variance + batch_weight * (batch_variance - self.variance)
        variance = pooled_variance + batch_weight * (1 - batch_weight) * delta**2
        return RunningMeanStd(count, self.mean + batch_weight * delta, variance)

    def clip_outliers(
        self, values: Shaped[AnyArray, "batch size"], valid: Bool[AnyArray, " batch"], min_width: ArrayLike = 0.0
    ) -> Float[Array, "batch size"]:
        """Clip the values that would dominate an `update`. Those within about 30 standard deviations are unchanged.

        A column's usual range runs from the median minimum to the median maximum of 8 interleaved groups of rows,
        so outliers in up to three groups do not move it. Values are clipped 5 widths outside that range, where the
        width is at least `min_width` and 6 running standard deviations. A column that has never varied has width 1.
        """
        values = jnp.asarray(values, jnp.float32)
        minima, maxima = _compute_group_extremes(values, valid)
        has_rows = minima <= maxima
        low = jnp.nanmedian(jnp.where(has_rows, minima, jnp.nan), 0)
        high = jnp.nanmedian(jnp.where(has_rows, maxima, jnp.nan), 0)
        width = jnp.maximum(jnp.maximum(high - low, _STDS_PER_WIDTH * jnp.sqrt(self.variance)), min_width)
        margin = _MAX_WIDTHS_OUTSIDE * jnp.where(width > 0, width, 1)
        # The bounds are NaN if no group has a valid row, and `fmin` and `fmax` then return the value.
        return jnp.fmin(jnp.fmax(values, (low - margin)[None]), (high + margin)[None])

    def clip_spikes(
        self, values: Float[AnyArray, "batch size"], valid: Bool[AnyArray, " batch"]
    ) -> Float[Array, "batch size"]:
        """Clip an isolated value that is hundreds of standard deviations out, and leave every other value exact.

        Unlike `clip_outliers`, this keeps the rare, large values of a sparse column. The usual range runs from the
        second lowest to the second highest extreme of the 8 groups, so a value that recurs in another group is
        usual. A value more than 100 widths outside becomes the nearer end of that range. A column that has never
        varied has no width, and is unchanged.
        """
        minima, maxima = _compute_group_extremes(jnp.asarray(values), valid)
        second_index = min(1, len(minima) - 1)
        low = jnp.sort(minima, 0)[None, second_index]
        high = jnp.sort(maxima, 0)[None, -1 - second_index]
        width = jnp.maximum(high - low, _STDS_PER_WIDTH * jnp.sqrt(self.variance)[None])
        distance = jnp.maximum(low - values, values - high)
        is_spike = (distance > _MAX_SPIKE_WIDTHS_OUTSIDE * width) & (width > 0) & (low <= high)
        return jnp.where(is_spike, jnp.clip(values, low, high), values)

    @property
    def std(self) -> Float[Array, " size"]:
        """The standard deviation, which is at least the rounding error of the mean."""
        return jnp.sqrt(self.variance + (_RELATIVE_ROUNDING_ERROR * self.mean) ** 2 + EPSILON)

    def standardize(
        self, values: Shaped[AnyArray, "*batch size"], min_std: ArrayLike = 0.0
    ) -> Float[Array, "*batch size"]:
        """Return (values - mean) / max(std, min_std), clipped to [-10, 10]."""
        scale = 1 / jnp.maximum(self.std, min_std)
        centered = values - expand_leading_dims(self.mean, values)
        return jnp.clip(centered * expand_leading_dims(scale, values), -_MAX_Z_SCORE, _MAX_Z_SCORE)


def _compute_group_extremes(
    values: Float[Array, "batch size"], valid: Bool[AnyArray, " batch"]
) -> tuple[Float[Array, "groups size"], Float[Array, "groups size"]]:
    """Return the minima and maxima of interleaved groups of rows: inf and -inf for a group with no valid row."""
    group_count = min(_OUTLIER_GROUP_COUNT, len(values))
    row_count = len(values) // group_count * group_count
    groups = values[:row_count].reshape(row_count // group_count, group_count, values.shape[-1])
    is_valid = jnp.reshape(valid[:row_count], (-1, group_count, 1))
    return jnp.where(is_valid, groups, jnp.inf).min(0), jnp.where(is_valid, groups, -jnp.inf).max(0)
