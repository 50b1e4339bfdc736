"""Network layers. Weights are initialized with NumPy, which avoids compiling an initializer."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.errors import InputError
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_leading_dims, expand_trailing_dims
from manyways.numerics.stored_keys import stored_keys

Rng = np.random.Generator | None  # None gives placeholder weights that use no memory, for loading stored ones
MAX_LAYER_WEIGHTS = 2**27
HIDDEN_GAIN = math.sqrt(2)
PIXEL_CATEGORY_COUNT = 16

_FIRST_PATCH_SIZE = 4
_LATER_PATCH_SIZE = 2
_FIRST_CHANNEL_COUNT = 16
_MAX_CHANNEL_COUNT = 32
_MAX_OUTPUT_POSITIONS = 36
_CATEGORY_VARIANCE_EPSILON = 0.01


@stored_keys("weight", "bias")
class Dense(eqx.Module):
    """An affine layer with orthogonal weights scaled by `gain`, and biases sampled from N(0, bias_std^2)."""

    weight: Float[AnyArray, "inputs outputs"]
    bias: Float[AnyArray, " outputs"]

    def __init__(self, input_size: int, output_size: int, rng: Rng, gain: float = 1.0, bias_std: float = 0.0) -> None:
        if input_size * output_size > MAX_LAYER_WEIGHTS:
            raise InputError(
                f"A layer of {input_size:,} x {output_size:,} weights exceeds the limit of {MAX_LAYER_WEIGHTS:,}. "
                "Lower network.width, or reduce the size of the observation or the action."
            )
        if rng is None:
            self.weight = np.broadcast_to(np.float32(0), (input_size, output_size))
            self.bias = np.broadcast_to(np.float32(0), output_size)
            return
        basis, _ = np.linalg.qr(rng.normal(size=(max(input_size, output_size), min(input_size, output_size))))
        basis = basis * rng.choice([-1, 1], basis.shape[1])
        self.weight = np.ascontiguousarray(gain * (basis if input_size >= output_size else basis.T), np.float32)
        self.bias = rng.normal(0, bias_std, output_size).astype(np.float32)

    def __call__(self, inputs: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
        """Apply the layer along `axis` of `inputs`, which is -1 or 0."""
        if axis == 0:
            # Without the barrier, XLA folds the transposes into the product and selects a slower kernel.
            weight, inputs = jax.lax.optimization_barrier((self.weight.T, inputs))
            return weight @ inputs + expand_trailing_dims(self.bias, inputs)
        return inputs @ self.weight + expand_leading_dims(self.bias, inputs)


@stored_keys("layers")
class ImageEncoder(eqx.Module):
    """Convolutions whose stride equals their kernel size, so that each is one matrix product over patches."""

    layers: list[Dense]
    shape: tuple[int, ...] = eqx.field(static=True)
    channels_first: bool = eqx.field(static=True)
    is_categorical: bool = eqx.field(static=True)
    patch_sizes: tuple[int, ...] = eqx.field(static=True)
    output_size: int = eqx.field(static=True)

    def __init__(self, shape: tuple[int, ...], rng: Rng, is_categorical: bool = False) -> None:
        self.shape = shape
        self.is_categorical = is_categorical
        self.channels_first = is_channels_first(shape)
        height, width, channels = (*shape[1:], shape[0]) if self.channels_first else shape
        channels *= PIXEL_CATEGORY_COUNT if is_categorical else 1
        self.layers = []
        patch_sizes: list[int] = []
        while not patch_sizes or height * width > _MAX_OUTPUT_POSITIONS:
            patch_size = _LATER_PATCH_SIZE if patch_sizes else _FIRST_PATCH_SIZE
            output_channels = min(_FIRST_CHANNEL_COUNT * 2 ** len(patch_sizes), _MAX_CHANNEL_COUNT)
            self.layers.append(Dense(patch_size * patch_size * channels, output_channels, rng, HIDDEN_GAIN))
            patch_sizes.append(patch_size)
            height = math.ceil(height / patch_size)
            width = math.ceil(width / patch_size)
            channels = output_channels
        self.patch_sizes = tuple(patch_sizes)
        self.output_size = height * width * channels

    def __call__(self, pixels: Float[Array, "*batch pixels"]) -> Float[Array, "*batch outputs"]:
        image = pixels.reshape(-1, *self.shape)
        if self.channels_first:
            image = image.transpose(0, 2, 3, 1)
        if self.is_categorical:
            image = encode_categories(image)
        for patch_size, layer in zip(self.patch_sizes, self.layers, strict=True):
            image = jax.nn.relu(layer(_extract_patches(image, patch_size)))
        return image.reshape(*pixels.shape[:-1], self.output_size)


def is_channels_first(image_shape: tuple[int, ...]) -> bool:
    return image_shape[0] < min(image_shape[1:])


def encode_categories(
    image: Float[Array, "batch height width channels"],
) -> Float[Array, "batch height width channels*categories"]:
    """One-hot encode each value, and standardize each category over the image, so that a rare object stands out.

    Values above the last category count as that category.
    """
    _, height, width, channels = image.shape
    indices = jnp.minimum(jnp.round(image), PIXEL_CATEGORY_COUNT - 1).reshape(-1, height * width, channels, 1)
    categories = expand_leading_dims(np.arange(PIXEL_CATEGORY_COUNT, dtype=np.float32), indices)
    planes = (indices == categories).astype(jnp.float32)
    frequency = planes.mean(1, keepdims=True)
    scale = 1 / jnp.sqrt(frequency * (1 - frequency) + _CATEGORY_VARIANCE_EPSILON)
    return ((planes - frequency) * scale).reshape(-1, height, width, channels * PIXEL_CATEGORY_COUNT)


def _extract_patches(
    image: Float[Array, "batch height width channels"], patch_size: int
) -> Float[Array, "batch patch_rows patch_columns patch"]:
    """Split `image` into flattened square patches, after zero-padding it to a multiple of `patch_size`."""
    _, height, width, channels = image.shape
    image = jnp.pad(image, ((0, 0), (0, -height % patch_size), (0, -width % patch_size), (0, 0)))
    row_count = image.shape[1] // patch_size
    column_count = image.shape[2] // patch_size
    patches = image.reshape(-1, row_count, patch_size, column_count, patch_size, channels).swapaxes(2, 3)
    return patches.reshape(-1, row_count, column_count, patch_size * patch_size * channels)
