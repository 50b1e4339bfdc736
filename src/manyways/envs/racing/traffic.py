"""Scripted rivals, which hold a lane at a fraction of the friction-limited speed and never spin."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from manyways.core.env import Context
from manyways.envs.racing import physics
from manyways.envs.racing.physics import DT
from manyways.envs.racing.state import Car, Rivals, State
from manyways.envs.racing.tracks import Tracks, Waypoint
from manyways.envs.scalar_types import BoolScalar, IntScalar

# Lanes are fractions of the track's width on that side.
MAX_INITIAL_LANE = 0.6
MAX_LANE = 0.9
YIELD_RATE = 0.03  # lane change per step of contact
LANE_SPRING = 2.0
LANE_DAMPING = 2.5
MAX_START_SPEED = 35.0
CONTACT_TOLERANCE = 0.1  # meters; cars that a collision has just separated still count as in contact
MAX_CONTACT_GAP = 5 * physics.LENGTH  # along the centerline


def compute_start_speed(waypoint: Waypoint, pace: float, context: Context) -> Float[Array, "*batch"]:
    return pace * jnp.minimum(_compute_speed_limit(waypoint, context), MAX_START_SPEED)


def init_rivals(
    distance: Float[Array, " rivals"],
    uniform: Float[Array, " rivals"],
    waypoint: Waypoint,
    pace: float,
    context: Context,
) -> Rivals:
    lane = MAX_INITIAL_LANE * (2 * uniform - 1)
    return Rivals(
        distance, compute_start_speed(waypoint, pace, context), _compute_lane_offset(lane, waypoint), 0 * lane, lane
    )


def step_rivals(rivals: Rivals, waypoint: Waypoint, pace: float, context: Context) -> Rivals:
    """Advance the rivals, whose nearest waypoints are `waypoint`, by one step."""
    traction = jnp.maximum(context["grip"], 0.0) * physics.REAR_FRICTION * physics.GRAVITY
    full_throttle = physics.compute_engine_force(rivals.speed, context["power"]) / physics.MASS
    acceleration = pace**2 * jnp.minimum(full_throttle, traction / 2)
    max_speed = rivals.speed + DT * (acceleration - physics.DRAG * rivals.speed**2 / physics.MASS)
    speed = jnp.clip(pace * _compute_speed_limit(waypoint, context), rivals.speed - DT * traction, max_speed)
    lateral_acceleration = (
        LANE_SPRING * (_compute_lane_offset(rivals.lane, waypoint) - rivals.offset)
        - LANE_DAMPING * rivals.lateral_speed
    )
    lateral_speed = rivals.lateral_speed + DT * lateral_acceleration
    offset = jnp.clip(rivals.offset + DT * lateral_speed, -waypoint.right_width, waypoint.left_width)
    return Rivals(rivals.distance + DT * speed, speed, offset, lateral_speed, rivals.lane)


def resolve_collisions(tracks: Tracks, state: State) -> tuple[Car, Rivals, BoolScalar]:
    """Separate the agent's car from overlapping rivals, by inelastic collisions between equal masses.

    Return the car, the rivals, and whether there is any contact.
    """
    car = state.car
    rivals = state.rivals
    x, y, waypoint = tracks.to_cartesian(state.track, state.origin + rivals.distance, rivals.offset)
    dx = car.x - x
    dy = car.y - y
    gap_x = dx * waypoint.cos + dy * waypoint.sin
    gap_y = dy * waypoint.cos - dx * waypoint.sin
    # The car's collision shape is its bounding box in each rival's frame, so a sliding car is wider.
    cos = car.cos * waypoint.cos + car.sin * waypoint.sin
    sin = car.sin * waypoint.cos - car.cos * waypoint.sin
    overlap_x = (physics.LENGTH * (1 + abs(cos)) + physics.WIDTH * abs(sin)) / 2 - abs(gap_x)
    overlap_y = (physics.WIDTH * (1 + abs(cos)) + physics.LENGTH * abs(sin)) / 2 - abs(gap_y)
    # Where a track crosses itself, cars on different sections do not collide.
    same_section = abs(tracks.wrap_distance(state.track, rivals.distance - state.distance)) < MAX_CONTACT_GAP
    overlap = same_section & (overlap_x > 0) & (overlap_y > 0)

    relative_vx = car.forward_speed * cos - car.lateral_speed * sin - rivals.speed
    relative_vy = car.forward_speed * sin + car.lateral_speed * cos - rivals.lateral_speed
    # The contact normal is along the axis on which the overlap began last.
    is_longitudinal = overlap_x * (abs(relative_vy) + 1) < overlap_y * (abs(relative_vx) + 1)
    normal_x = jnp.where(overlap & is_longitudinal, jnp.where(gap_x > 0, 1.0, -1.0), 0.0)
    normal_y = jnp.where(overlap & ~is_longitudinal, jnp.where(gap_y > 0, 1.0, -1.0), 0.0)
    shift = jnp.where(is_longitudinal, overlap_x, overlap_y) / 2
    impulse = jnp.maximum(-(normal_x * relative_vx + normal_y * relative_vy), 0.0) / 2

    car = car._replace(
        x=car.x + jnp.sum(shift * (normal_x * waypoint.cos - normal_y * waypoint.sin)),
        y=car.y + jnp.sum(shift * (normal_x * waypoint.sin + normal_y * waypoint.cos)),
        forward_speed=car.forward_speed + jnp.sum(impulse * (normal_x * cos + normal_y * sin)),
        lateral_speed=car.lateral_speed + jnp.sum(impulse * (normal_y * cos - normal_x * sin)),
    )
    touching = same_section & (overlap_x > -CONTACT_TOLERANCE) & (overlap_y > -CONTACT_TOLERANCE)
    # A rival that is hit changes lane. Otherwise the agent could push it around the track for the entire race.
    lane = rivals.lane - YIELD_RATE * touching * jnp.where(gap_y > 0, 1.0, -1.0)
    rivals = rivals._replace(
        lane=jnp.clip(lane, -MAX_LANE, MAX_LANE),
        distance=rivals.distance - shift * normal_x,
        offset=rivals.offset - shift * normal_y,
        speed=rivals.speed - impulse * normal_x,
        lateral_speed=rivals.lateral_speed - impulse * normal_y,
    )
    return car, rivals, jnp.any(touching)


def count_overtakes(tracks: Tracks, state: State) -> IntScalar:
    # Every rival starts less than a lap ahead, for which floor(leads) + 1 is 0.
    leads = (state.distance - state.rivals.distance) / tracks.get_length(state.track)
    return jnp.sum(jnp.floor(leads) + 1).astype(jnp.int32)


def _compute_speed_limit(waypoint: Waypoint, context: Context) -> Float[Array, "*batch"]:
    return waypoint.speed_limit * jnp.sqrt(jnp.maximum(context["grip"], 0.0))


def _compute_lane_offset(lane: Float[Array, " rivals"], waypoint: Waypoint) -> Float[Array, " rivals"]:
    return lane * jnp.where(lane > 0, waypoint.left_width, waypoint.right_width)
