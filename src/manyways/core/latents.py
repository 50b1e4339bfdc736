"""Latent spaces. Only `sample_for_training` imports JAX, so a latent search runs without it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, cast

import numpy as np
from jaxtyping import Float

from manyways.core.errors import InputError
from manyways.numerics.array_types import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray

MAX_LATENT_SIZE = 256
ANCHOR_SHARE = 0.125  # of training episodes
_ON_AXIS_FRACTION = 0.4
_ON_SURFACE_FRACTION = 0.55
_MIN_UNIFORM = 1e-6  # keeps the inverse error function finite

ArrayT = TypeVar("ArrayT", bound=AnyArray)


@dataclass(frozen=True)
class Sphere:
    """Latents on the unit sphere. The anchor is the origin, and takes a fraction `anchor_share` of training."""

    size: int = 3
    anchor_share: float = 0.0
    is_finite: ClassVar[bool] = False

    @property
    def anchor(self) -> Float[np.ndarray, " latent"] | None:
        return np.zeros(self.size, np.float32) if self.anchor_share else None

    @property
    def region_count(self) -> int:
        """The number of latent bins: the anchor, then a spherical cap at each end of each axis."""
        return 2 * self.size + 1

    def compute_bin_weights(self, latent: Float[AnyArray, "*batch latent"]) -> Float[AnyArray, "*batch latent_bins"]:
        """Softly assign each latent to the bins. The weights sum to 1."""
        xp = latent.__array_namespace__()
        cap_weights = split_half_axes(latent) ** 2
        is_anchor = cap_weights.sum(-1, keepdims=True) < 0.5  # the squared norm is 0 or 1
        return xp.concatenate([is_anchor, cap_weights], -1)

    def sample(self, count: int, rng: np.random.Generator) -> Float[np.ndarray, "count latent"]:
        """Sample uniformly from the sphere, which excludes the anchor."""
        return self.project(rng.normal(size=(count, self.size)))

    def sample_for_training(self, key: "PRNGKeyArray", shape: tuple[int, ...]) -> "Float[Array, '*shape latent']":
        """Sample the anchor with probability `anchor_share`, and otherwise uniformly from the sphere."""
        import jax

        direction_key, anchor_key = jax.random.split(key)
        latent = self.project(jax.random.normal(direction_key, (*shape, self.size)))
        if not self.anchor_share:
            return latent
        is_anchor = jax.random.uniform(anchor_key, (*shape, 1)) < self.anchor_share
        return jax.numpy.where(is_anchor, 0, latent)

    def project(self, points: ArrayT) -> ArrayT:
        """Scale each point [..., size] to unit length."""
        norms = ((points**2).sum(-1, keepdims=True) + 1e-20) ** 0.5
        return cast(ArrayT, (points / norms).astype(np.float32))


@dataclass(frozen=True)
class Finite:
    """One-hot latents. If `anchored`, the first is the anchor."""

    size: int
    anchored: bool = True
    is_finite: ClassVar[bool] = True

    @property
    def anchor(self) -> Float[np.ndarray, " latent"] | None:
        return self.all_latents[0] if self.anchored else None

    @property
    def all_latents(self) -> Float[np.ndarray, "latent latent"]:
        return np.eye(self.size, dtype=np.float32)

    @property
    def region_count(self) -> int:
        """The number of latent bins: one for each latent."""
        return self.size

    def compute_bin_weights(self, latent: Float[AnyArray, "*batch latent"]) -> Float[AnyArray, "*batch latent_bins"]:
        return latent

    def sample(self, count: int, rng: np.random.Generator) -> Float[np.ndarray, "count latent"]:
        """Sample without replacement, starting a new permutation whenever all latents are used."""
        permutations = [rng.permutation(self.size) for _ in range(count // self.size + 1)]
        return self.all_latents[np.concatenate(permutations)[:count]]

    def sample_for_training(self, key: "PRNGKeyArray", shape: tuple[int, ...]) -> "Float[Array, '*shape latent']":
        import jax

        return jax.nn.one_hot(jax.random.randint(key, shape, 0, self.size), self.size)

    def project(self, points: Float[np.ndarray, "*batch latent"]) -> Float[np.ndarray, "*batch latent"]:
        """Return the one-hot latent nearest to each point."""
        return self.all_latents[points.argmax(-1)]


@dataclass(frozen=True)
class Ball:
    """Latents in the unit ball. The anchor is the origin, and a style grows stronger with the distance from it."""

    size: int
    is_finite: ClassVar[bool] = False

    @property
    def anchor(self) -> Float[np.ndarray, " latent"]:
        return np.zeros(self.size, np.float32)

    @property
    def region_count(self) -> int:
        """The number of latent bins: the anchor, then the positive and the negative end of each axis."""
        return 2 * self.size + 1

    def compute_bin_weights(self, latent: Float[AnyArray, "*batch latent"]) -> Float[AnyArray, "*batch latent_bins"]:
        """Softly assign each latent to the bins. The weights sum to 1 at the anchor and on the surface only."""
        squared_radius = (latent**2).sum(-1, keepdims=True)
        end_weights = (split_half_axes(latent) * squared_radius) ** 2
        return latent.__array_namespace__().concatenate([squared_radius == 0, end_weights], -1)

    def sample(self, count: int, rng: np.random.Generator) -> Float[np.ndarray, "count latent"]:
        """Sample as in training, without the anchor."""
        return self._transform_samples(rng.normal(size=(count, self.size)), rng.random((count, 2)))

    def sample_for_training(self, key: "PRNGKeyArray", shape: tuple[int, ...]) -> "Float[Array, '*shape latent']":
        import jax

        # One call to the generator compiles and runs faster than two.
        uniform = jax.random.uniform(key, (*shape, self.size + 3), minval=_MIN_UNIFORM)
        latent = self._transform_samples(jax.lax.erf_inv(2 * uniform[..., 3:] - 1), uniform[..., 1:3])
        return jax.numpy.where(uniform[..., :1] < ANCHOR_SHARE, 0, latent)

    def resample_signs(
        self, latents: "Float[Array, '*shape latent']", positive_shares: "Float[Array, ' latent']", key: "PRNGKeyArray"
    ) -> "Float[Array, '*shape latent']":
        """Make each coordinate positive with its axis's probability in `positive_shares`, and otherwise negative."""
        import jax

        is_positive = jax.random.uniform(key, latents.shape) < jax.numpy.broadcast_to(positive_shares, latents.shape)
        return jax.numpy.where(is_positive, 1, -1) * abs(latents)

    def project(self, points: ArrayT) -> ArrayT:
        """Move each point [..., size] outside the ball onto its surface."""
        norms = (points**2).sum(-1, keepdims=True) ** 0.5
        return cast(ArrayT, (points / norms.clip(1)).astype(np.float32))

    def _transform_samples(self, normal: ArrayT, uniform: ArrayT) -> ArrayT:
        """Map normal samples [..., size] and uniform samples [..., 2] to latents."""
        magnitudes = normal.__array_namespace__().abs(normal)
        # A random direction in many dimensions is never near an axis, which is where single targets lie.
        is_kept = (uniform[..., :1] >= _ON_AXIS_FRACTION) | (magnitudes == magnitudes.max(-1, keepdims=True))
        radius = (uniform[..., 1:] / (1 - _ON_SURFACE_FRACTION)).clip(0, 1)
        return cast(ArrayT, (Sphere(self.size).project(normal * is_kept) * radius).astype(np.float32))


LatentSpace = Sphere | Finite | Ball
# For each axis of a `Ball`, the fraction of training latents on its positive half. None is half for each.
PositiveShares: TypeAlias = Float[AnyArray, " latent"] | None


def split_half_axes(latent: ArrayT) -> ArrayT:
    """Return [max(z, 0), max(-z, 0)] along the last axis."""
    xp = latent.__array_namespace__()
    return cast(ArrayT, xp.maximum(xp.concatenate([latent, -latent], -1), 0))


def latent_space_to_json(space: LatentSpace) -> dict[str, Any]:
    if isinstance(space, Finite):
        return {"kind": "one-hot", "size": space.size, "anchored": space.anchored}
    if isinstance(space, Ball):
        return {"kind": "ball", "size": space.size}
    return {"kind": "sphere", "size": space.size, "anchor_share": space.anchor_share}


def latent_space_from_json(schema: Mapping[str, Any]) -> LatentSpace:
    size = schema["size"]
    if size not in range(1, MAX_LATENT_SIZE + 1):
        raise ValueError(f"the latent size must be 1 to {MAX_LATENT_SIZE}; got {size!r:.20}")
    match schema["kind"]:
        case "one-hot":
            return Finite(size, schema["anchored"])
        case "sphere":
            return Sphere(size, schema["anchor_share"])
        case "ball":
            return Ball(size)
    raise ValueError(f"the latent kind must be 'one-hot', 'sphere' or 'ball'; got {schema['kind']!r:.20}")


def validate_latent(space: LatentSpace, value: object) -> Float[np.ndarray, " latent"]:
    """Convert `value`, or its `latent` attribute, to a latent of `space`. Raise an InputError if it is not one."""
    try:
        latent = np.asarray(getattr(value, "latent", value), np.float32)
    except (TypeError, ValueError):
        latent = np.empty(0, np.float32)
    if latent.shape != (space.size,) or not np.isfinite(latent).all():
        raise InputError(f"latent must be {space.size} finite numbers for this family; got {value!r:.80}.")
    return latent
