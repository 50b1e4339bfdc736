"""The observation. It is relative to the car, and identifies neither the track nor the position on it."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from manyways.envs.racing.state import State
from manyways.envs.racing.tracks import PREVIEW_SIZE, WIDTH_SCALE, Tracks
from manyways.envs.scalar_types import FloatScalar

RIVAL_RANGE = 60.0  # meters along the track within which rivals are observed
RIVAL_SLOTS = 3
RIVAL_VALUES = 4
CAR_VALUES = 8
SIZE = CAR_VALUES + PREVIEW_SIZE + RIVAL_SLOTS * RIVAL_VALUES
# Divisors that bring each observation to a magnitude of about 1.
FORWARD_SPEED_SCALE = 30
LATERAL_SPEED_SCALE = 5
RIVAL_OFFSET_SCALE = 5
RIVAL_SPEED_SCALE = 10


def compute_heading_error(state: State) -> tuple[FloatScalar, FloatScalar]:
    """Return the cosine and sine of the angle from the centerline's direction to the car's."""
    car = state.car
    position = state.position
    return car.cos * position.cos + car.sin * position.sin, car.sin * position.cos - car.cos * position.sin


def compute_observation(tracks: Tracks, state: State) -> Float[Array, " obs"]:
    car = state.car
    position = state.position
    motion = [car.forward_speed / FORWARD_SPEED_SCALE, car.lateral_speed / LATERAL_SPEED_SCALE, car.yaw_rate]
    edges = [
        (position.left_width - position.offset) / WIDTH_SCALE,
        (position.right_width + position.offset) / WIDTH_SCALE,
    ]
    car_values = jnp.stack([*motion, *compute_heading_error(state), *edges, position.off_track_distance > 0])
    return jnp.concatenate(
        [car_values, tracks.get_preview(state.track, position.arc_length), _encode_rivals(tracks, state)]
    )


def _encode_rivals(tracks: Tracks, state: State) -> Float[Array, " rival_values"]:
    """Encode the two nearest rivals ahead and the nearest behind, with zeros where none is in range."""
    rivals = state.rivals
    if rivals.distance.size == 0:
        return jnp.zeros(RIVAL_SLOTS * RIVAL_VALUES)
    gap = tracks.wrap_distance(state.track, rivals.distance - state.distance)
    ahead = jnp.where(gap >= 0, gap, jnp.inf)
    # Masked minima, because sorting is slow on a CPU.
    second_ahead = jnp.where(ahead > ahead.min(), ahead, jnp.inf)
    behind = jnp.where(gap < 0, -gap, jnp.inf)
    values = [
        jnp.ones_like(gap),
        1 - abs(gap) / RIVAL_RANGE,
        (rivals.offset - state.position.offset) / RIVAL_OFFSET_SCALE,
        (rivals.speed - state.car.forward_speed) / RIVAL_SPEED_SCALE,
    ]
    distance = jnp.stack([ahead, second_ahead, behind])
    is_selected = (distance == distance.min(axis=1, keepdims=True)) & (distance < RIVAL_RANGE)
    totals = jnp.where(is_selected[:, None], jnp.stack(values)[None], 0.0).sum(axis=2)
    # Column 0 counts the selected rivals, so ties are averaged.
    return (totals / jnp.maximum(totals[:, :1], 1)).ravel()
