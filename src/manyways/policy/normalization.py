"""Standardization of flat observations by running statistics, with rules for pixels and for entries in [0, 1]."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Num

from manyways.core.observation_layout import ObsLayout
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_leading_dims
from manyways.numerics.running_stats import RunningMeanStd
from manyways.policy.layers import is_channels_first
from manyways.policy.network import NetworkSettings

_MAX_PIXEL = 255
# A quarter of the range of the pixel values.
_FULL_RANGE_PIXEL_STD = np.float32(64)
_UNIT_RANGE_PIXEL_STD = np.float32(0.25)
_VARIANCE_EPSILON = 1e-6


@dataclass(frozen=True)
class Normalization:
    layout: ObsLayout
    settings: NetworkSettings

    def update(
        self, statistics: RunningMeanStd, obs: Num[Array, "batch obs"], valid: Bool[Array, " batch"]
    ) -> RunningMeanStd:
        layout = self.layout
        if self.settings.normalizer == "robust" and not layout.is_pixel.all():
            declared_width = (layout.in_unit_range + layout.is_pixel * _MAX_PIXEL).astype(np.float32)
            obs = statistics.clip_outliers(obs, valid, declared_width)
        return statistics.update(obs, valid)

    def apply(self, statistics: RunningMeanStd, obs: Num[Array, "*batch obs"]) -> Float[Array, "*batch obs"]:
        mean = statistics.mean
        # Dividing a rarely set flag or pixel by its std would give a very large input. The ratio of the variance
        # to the Bernoulli variance is 1 for a binary entry, and near 0 for a continuous one that varies little.
        bernoulli_variance = jnp.abs(mean * (1 - mean))
        variance_ratio = (statistics.variance + _VARIANCE_EPSILON) / (bernoulli_variance + _VARIANCE_EPSILON)
        min_std = self.layout.in_unit_range * jnp.clip(variance_ratio, 0, 1) + self._compute_min_pixel_std(statistics)
        obs = obs.astype(jnp.float32)
        standardized = statistics.standardize(obs, min_std)
        if not self.settings.categorical_images:
            return standardized
        return jnp.where(expand_leading_dims(self.layout.is_pixel, obs), obs, standardized)  # the encoder reads indices

    def _compute_min_pixel_std(self, statistics: RunningMeanStd) -> Float[AnyArray, " obs"]:
        """Return the least divisor of each pixel, and 0 for other entries.

        The robust normalizer scales it to the channel's most variable pixel, so a 0/1 grid is read like a 0/255 one.
        """
        layout = self.layout
        if self.settings.normalizer == "plain" or not layout.images:
            return layout.is_pixel * _FULL_RANGE_PIXEL_STD
        parts: list[AnyArray] = []
        previous_end = 0
        for start, shape in layout.images:
            end = start + math.prod(shape)
            spatial_axes = (1, 2) if is_channels_first(shape) else (0, 1)
            max_variance = statistics.variance[start:end].reshape(shape).max(spatial_axes, keepdims=True)
            min_std = jnp.clip(2 * jnp.sqrt(max_variance), _UNIT_RANGE_PIXEL_STD, _FULL_RANGE_PIXEL_STD)
            min_std = jnp.where(statistics.count > 0, min_std, _FULL_RANGE_PIXEL_STD)
            parts += [np.zeros(start - previous_end, np.float32), jnp.broadcast_to(min_std, shape).ravel()]
            previous_end = end
        return jnp.concatenate([*parts, np.zeros(layout.size - previous_end, np.float32)])
