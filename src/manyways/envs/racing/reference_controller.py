"""A scripted controller that follows the centerline at the friction-limited speed. It ignores rivals."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from manyways.core.env import Context
from manyways.envs.racing import physics
from manyways.envs.racing.env import Racing
from manyways.envs.racing.observation import compute_heading_error
from manyways.envs.racing.state import State

LOOKAHEAD_SECONDS = (0.05, 0.15, 0.25)
LOOKAHEAD_SPAN = 0.2  # from the first lookahead to the last
OFFSET_GAIN = 2.0
OFFSET_DAMPING = 2.5
YAW_RATE_GAIN = 0.15
SPEED_GAIN = 4.0
MAX_GRIP_FRACTION = 0.95  # keeps the inverse of the tire model finite
MIN_TRACTION_FRACTION = 0.2
FULL_BRAKE_GRIP = 1.1  # deceleration at full brake, relative to the front axle's friction limit


def reference_action(env: Racing, state: State, context: Context, pace: float = 1.0) -> Float[Array, "1 2"]:
    """Return the action for one state, in pure JAX. `pace` is a fraction of the friction-limited speed."""
    car = state.car
    position = state.position
    speed = jnp.maximum(car.forward_speed, physics.MIN_SLIP_SPEED)
    grip = context["grip"] * physics.FRONT_FRICTION * physics.GRAVITY
    waypoint, _ = env.tracks.get_waypoint(state.track, position.arc_length + speed * jnp.array(LOOKAHEAD_SECONDS))

    # Lateral acceleration is curvature feedforward plus PD feedback on the offset. Steer to the matching yaw rate.
    cos, sin = compute_heading_error(state)
    feedback = -OFFSET_GAIN * position.offset - OFFSET_DAMPING * (car.forward_speed * sin + car.lateral_speed * cos)
    lateral_acceleration = jnp.clip(speed**2 * waypoint.curvature[1] + feedback, -grip, grip)
    yaw_rate = lateral_acceleration / speed
    slip = (
        jnp.arctanh(jnp.clip(lateral_acceleration / grip, -MAX_GRIP_FRACTION, MAX_GRIP_FRACTION))
        / physics.FRONT_STIFFNESS
    )
    course = jnp.arctan((car.lateral_speed + physics.HALF_WHEELBASE * yaw_rate) / speed)
    steer = (course + slip + YAW_RATE_GAIN * (yaw_rate - car.yaw_rate)) / physics.compute_max_steering_angle(speed)

    # Track the speed profile and its slope, within the grip that remains after cornering.
    target_speed = pace * jnp.sqrt(context["grip"]) * waypoint.speed_limit
    slope = jnp.minimum(target_speed[2] - target_speed[0], 0.0) / LOOKAHEAD_SPAN
    target_acceleration = slope + SPEED_GAIN * (target_speed[0] - car.forward_speed)
    used_grip = jnp.maximum(abs(lateral_acceleration), abs(car.forward_speed * car.yaw_rate))
    rear_grip = grip * physics.REAR_FRICTION / physics.FRONT_FRICTION
    traction = (
        physics.MASS / 2 * jnp.sqrt(jnp.maximum(rear_grip**2 - used_grip**2, (MIN_TRACTION_FRACTION * grip) ** 2))
    )
    force = jnp.minimum(physics.MASS * target_acceleration + physics.DRAG * speed**2, traction)
    max_brake_force = physics.MASS * grip * FULL_BRAKE_GRIP
    pedal = force / jnp.where(force > 0, physics.compute_engine_force(speed, context["power"]), max_brake_force)
    return jnp.clip(jnp.stack([steer, pedal]), -1.0, 1.0)[None]
