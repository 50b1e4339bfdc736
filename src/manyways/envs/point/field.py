"""The field's geometry: four long obstacles split its middle into five lanes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.envs.scalar_types import BoolScalar
from manyways.numerics.array_types import AnyArray

LOW = np.array([-1.15, -0.53], np.float32)
HIGH = np.array([1.15, 0.83], np.float32)
START = np.array([-1.0, 0.0], np.float32)
GOAL = np.array([1.0, 0.0], np.float32)
GOAL_HALF_SIDE = 0.12

# Each obstacle is a capsule around a horizontal segment centered on x = 0. They are long so that the mass
# spends a third of an episode in a lane, which separates the routes' mean positions.
OBSTACLE_Y = np.array([-0.3, 0.0, 0.3, 0.6], np.float32)
OBSTACLE_HALF_LENGTH = 0.3
OBSTACLE_RADIUS = 0.07

# The poor route is the outermost, so a method that optimizes only diversity converges to it.
ROUTES = {"far-south": -0.45, "south": -0.15, "north": 0.15, "far-north": 0.45, "mud": 0.75}
GOOD_ROUTES = tuple(name for name in ROUTES if name != "mud")


def is_in_mud(position: Float[Array, "2"]) -> BoolScalar:
    return (jnp.abs(position[0]) < OBSTACLE_HALF_LENGTH) & (position[1] > OBSTACLE_Y[-1])


def apply_displacement(position: Float[Array, "2"], displacement: Float[Array, "2"]) -> Float[Array, "2"]:
    """Return `position + displacement`, without the component that would enter an obstacle or leave the field."""
    dx = position[0] - jnp.clip(position[0], -OBSTACLE_HALF_LENGTH, OBSTACLE_HALF_LENGTH)
    dy = position[1] - OBSTACLE_Y
    distance = jnp.maximum(jnp.sqrt(dx**2 + dy**2), 1e-6)
    normal_x = dx / distance
    normal_y = dy / distance
    # Stopping at each obstacle's tangent, not at its surface, prevents tunneling at any wind speed.
    penetration = jnp.maximum(OBSTACLE_RADIUS - distance - normal_x * displacement[0] - normal_y * displacement[1], 0.0)
    is_deepest = jnp.argmax(penetration) == jnp.arange(len(OBSTACLE_Y))
    correction = jnp.stack([jnp.sum(is_deepest * penetration * normal_x), jnp.sum(is_deepest * penetration * normal_y)])
    return jnp.clip(position + displacement + correction, LOW, HIGH)


def route(positions: Float[AnyArray, "steps 2"]) -> str | None:
    """Return the name of the lane in which the trajectory `positions` last crossed x = 0 eastward.

    Return None if it never crossed.
    """
    x, y = np.asarray(positions).T
    crossings = np.flatnonzero((x[:-1] < 0) & (x[1:] >= 0))
    if len(crossings) == 0:
        return None
    return list(ROUTES)[np.searchsorted(OBSTACLE_Y, y[crossings[-1]])]
