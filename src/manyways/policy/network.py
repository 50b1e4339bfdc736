"""The latent-conditioned network that actors and critics use."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from manyways.core.config_base import Settings
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.layers import HIDDEN_GAIN, Dense, ImageEncoder, Rng
from manyways.policy.modulation import Modulation, compute_gates

Activation = Literal["tanh", "relu"]
Images = tuple[tuple[int, tuple[int, ...]], ...]  # the offset and shape of each image in a flat observation

_CRITIC_HEAD_GAIN = 0.1
# Random biases give each latent a state-independent action preference, so that members explore different regions.
_GATED_BIAS_STD = 1.0
_RMS_NORM_EPSILON = 1e-6
# A CPU vectorizes along the last axis, so a network up to this size runs faster with the batch on that axis.
_MAX_BATCH_LAST_SIZE = 24


class NetworkSettings(Settings):
    kind: Literal["multiplicative", "concatenation", "modulated"] = "multiplicative"
    width: int = Field(64, ge=1, le=4096)
    depth: int = Field(2, ge=1, le=16)  # hidden layers; the multiplicative kind has its gated layers besides
    recurrent: bool = False  # give the actor a memory of `width` values
    categorical_images: bool = False  # image values are category indices from 0 to 15, not intensities
    latent_size: int = Field(3, ge=1, le=64)
    actor_activation: Activation = "tanh"
    critic_activation: Activation = "relu"
    critic_norm: bool = False
    member_heads: bool = False  # give the actor one output layer for each latent dimension
    # New runs default to "robust", which clips outliers and scales pixels by their range. Stored runs lack the key.
    normalizer: Literal["plain", "robust"] = "plain"
    head_gain: float = Field(0.01, gt=0)  # near 0, all latents start with a uniform policy; at 1 they start distinct


@stored_keys("encoders", "input_layer", "gated_layers", "hidden_layer", "head", "modulation", "extra_layers")
class Network(eqx.Module):
    """An MLP of input x and latent z, with activation f.

    Multiplicative: h = f(W_input x); u = h + sum_i z_i f(W_gated_i h); output = W_head f(W_hidden u).
    Concatenation: output = W_head f(W_hidden f(W_input [x, z])).
    Modulated: see `Modulation`.

    These have a depth of 2. The layer f(W_hidden .) occurs depth - 1 times, each with its own weights.
    """

    encoders: list[ImageEncoder]
    input_layer: Dense
    gated_layers: list[Dense]  # one product for each latent dimension is faster on a CPU than one einsum
    hidden_layer: Dense | None  # None at depth 1
    head: Dense
    modulation: Modulation | None
    extra_layers: list[Dense]  # between `hidden_layer` and `head`
    images: Images = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)
    use_rms_norm: bool = eqx.field(static=True)
    has_member_heads: bool = eqx.field(static=True)

    def __init__(
        self,
        settings: NetworkSettings,
        input_size: int,
        latent_size: int,
        output_size: int,
        rng: Rng,
        *,
        critic: bool = False,
        images: Images = (),
    ) -> None:
        self.images = images
        self.activation = settings.critic_activation if critic else settings.actor_activation
        self.use_rms_norm = critic and settings.critic_norm
        self.has_member_heads = settings.member_heads and not critic and settings.kind != "modulated"

        self.encoders = [ImageEncoder(shape, rng, settings.categorical_images) for _, shape in images]
        input_size = self.get_encoded_size(input_size)
        width = settings.width
        gate_count = latent_size if settings.kind == "multiplicative" else 0
        concatenated_size = latent_size if settings.kind == "concatenation" else 0
        self.input_layer = Dense(input_size + concatenated_size, width, rng, HIDDEN_GAIN)
        self.gated_layers = [Dense(width, width, rng, bias_std=_GATED_BIAS_STD) for _ in range(gate_count)]
        depth = settings.depth
        self.hidden_layer = Dense(width, width, rng, 1.0 if gate_count else HIDDEN_GAIN) if depth > 1 else None
        self.extra_layers = [Dense(width, width, rng, HIDDEN_GAIN) for _ in range(depth - 2)]
        head_count = latent_size if self.has_member_heads else 1
        self.head = Dense(width, output_size * head_count, rng, _CRITIC_HEAD_GAIN if critic else settings.head_gain)
        self.modulation = (
            Modulation(latent_size, width, depth, output_size, rng, critic=critic)
            if settings.kind == "modulated"
            else None
        )

    def get_encoded_size(self, input_size: int) -> int:
        """Return the size of the result of `encode_images`."""
        return input_size + sum(encoder.output_size - math.prod(encoder.shape) for encoder in self.encoders)

    def __call__(
        self, inputs: Float[Array, "*#batch inputs"], latent: Float[Array, "*#batch latent"]
    ) -> Float[Array, "*batch outputs"]:
        """The leading axes of `inputs` and `latent` broadcast. Layers that do not depend on the latent run once."""
        return self.apply_layers(self.encode_images(inputs), latent)

    def apply_layers(
        self, inputs: Float[Array, "*#batch encoded"], latent: Float[Array, "*#batch latent"]
    ) -> Float[Array, "*batch outputs"]:
        batch_shape = jnp.broadcast_shapes(inputs.shape[:-1], latent.shape[:-1])
        if self.modulation is not None:
            return self._apply_modulated(self.modulation, inputs, latent)
        if not self.gated_layers:
            parts = [jnp.broadcast_to(part, (*batch_shape, part.shape[-1])) for part in (inputs, latent)]
            inputs = jnp.concatenate(parts, -1)
            inputs = inputs.reshape(-1, inputs.shape[-1])
        is_batch_last = inputs.ndim == 2 and max(self.input_layer.weight.shape) <= _MAX_BATCH_LAST_SIZE
        feature_axis = 0 if is_batch_last else -1
        inputs = jnp.moveaxis(inputs, -1, feature_axis)
        gates = jnp.moveaxis(latent, -1, feature_axis)

        hidden = self._apply_layer(self.input_layer, inputs, feature_axis)
        mixed = hidden
        for index, gated_layer in enumerate(self.gated_layers):
            gate = jax.lax.index_in_dim(gates, index, feature_axis % latent.ndim)
            mixed = mixed + gate * self._apply_layer(gated_layer, hidden, feature_axis)
        for layer in self._later_layers:
            mixed = self._apply_layer(layer, mixed, feature_axis)
        outputs = self.head(mixed, feature_axis)
        outputs = jnp.moveaxis(outputs, feature_axis, -1).reshape(*batch_shape, -1)
        if not self.has_member_heads:
            return outputs
        return (outputs.reshape(*batch_shape, latent.shape[-1], -1) * latent[..., None]).sum(-2)

    @property
    def _later_layers(self) -> list[Dense]:
        return [] if self.hidden_layer is None else [self.hidden_layer, *self.extra_layers]

    def _apply_modulated(
        self, modulation: Modulation, inputs: Float[Array, "*#batch inputs"], latent: Float[Array, "*#batch latent"]
    ) -> Float[Array, "*batch outputs"]:
        gates = compute_gates(latent)
        hidden = inputs
        for index, layer in enumerate((self.input_layer, *self._later_layers)):
            hidden = self._activate(modulation.modulate(index, self._normalize(layer(hidden), -1), gates))
        return self.head(hidden) + modulation.compute_output_shift(hidden, gates)

    def _apply_layer(self, layer: Dense, inputs: Float[Array, "..."], feature_axis: int) -> Float[Array, "..."]:
        return self._activate(self._normalize(layer(inputs, feature_axis), feature_axis))

    def _normalize(self, values: Float[Array, "..."], feature_axis: int) -> Float[Array, "..."]:
        if not self.use_rms_norm:
            return values
        return values * jax.lax.rsqrt((values**2).mean(feature_axis, keepdims=True) + _RMS_NORM_EPSILON)

    def _activate(self, values: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.tanh(values) if self.activation == "tanh" else jax.nn.relu(values)

    def encode_images(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch encoded"]:
        """Replace the pixels of each image in `inputs` with its encoder's output."""
        parts = []
        previous_end = 0
        for (start, shape), encoder in zip(self.images, self.encoders, strict=True):
            end = start + math.prod(shape)
            parts += [inputs[..., previous_end:start], encoder(inputs[..., start:end])]
            previous_end = end
        return jnp.concatenate([*parts, inputs[..., previous_end:]], -1)
