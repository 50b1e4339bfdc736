"""A rear-wheel-drive dynamic bicycle model. Each axle's force is limited to a friction circle."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from manyways.envs.racing.state import Car
from manyways.envs.scalar_types import FloatScalar, IntScalar
from manyways.numerics.array_types import AnyArray

DT = 0.1
SUBSTEPS = 4

LENGTH = 4.4
WIDTH = 1.9
MASS = 1200.0
YAW_INERTIA = 2000.0
HALF_WHEELBASE = 1.3  # the weight is split evenly and does not shift
POWER = 240e3
FULL_POWER_SPEED = 24.0  # below it the engine gives a constant force
DRAG = 1.1  # newtons per (m/s)²
GRAVITY = 9.81
# The rear has more grip and is stiffer, so the car understeers until the throttle saturates the rear.
FRONT_FRICTION = 1.2
REAR_FRICTION = 1.3
FRONT_STIFFNESS = 10.0  # fraction of the axle's grip per radian of slip
REAR_STIFFNESS = 14.0
FRONT_BRAKE_BIAS = 1.2  # the front saturates first, which keeps braking stable
MIN_SLIP_SPEED = 5.0  # slip is measured against at least this speed; the tire model is too stiff to integrate below it
MAX_STEERING_ANGLE = 0.7  # radians, at a standstill
HALF_STEERING_SPEED = 30  # the speed at which the maximum steering angle is halved


def compute_max_steering_angle(speed: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """Return the wheel angle at full steering. It decreases with speed, but can always saturate the tires."""
    return MAX_STEERING_ANGLE / (1 + abs(speed) / HALF_STEERING_SPEED)


def compute_engine_force(speed: Float[Array, "*batch"], power: Float[AnyArray, ""]) -> Float[Array, "*batch"]:
    return jnp.divide(power * POWER, jnp.maximum(speed, FULL_POWER_SPEED))


def compute_slip_angle(car: Car) -> FloatScalar:
    """Return the unsigned angle between heading and velocity. It tends to 0 near a standstill."""
    return jnp.arctan(abs(car.lateral_speed) / jnp.maximum(abs(car.forward_speed), MIN_SLIP_SPEED))


def step_car(
    car: Car, steer: FloatScalar, pedal: FloatScalar, grip: Float[AnyArray, ""], power: Float[AnyArray, ""]
) -> Car:
    """Advance `car` by DT. `steer` and `pedal` are in [-1, 1]; a negative pedal brakes."""
    angle = steer * compute_max_steering_angle(car.forward_speed)
    cos = jnp.cos(angle)
    sin = jnp.sin(angle)
    throttle = jnp.maximum(pedal, 0.0)
    brake = jnp.maximum(-pedal, 0.0)
    load = jnp.maximum(grip, 1e-6) * MASS * GRAVITY / 2
    front_limit = FRONT_FRICTION * load
    rear_limit = REAR_FRICTION * load
    dt = DT / SUBSTEPS

    def substep(_: IntScalar, car: Car) -> Car:
        vx = car.forward_speed
        vy = car.lateral_speed
        axle_yaw_speed = HALF_WHEELBASE * car.yaw_rate
        rolling_speed = cos * vx + sin * (vy + axle_yaw_speed)
        sliding_speed = cos * (vy + axle_yaw_speed) - sin * vx
        longitudinal, lateral = _compute_axle_force(
            rolling_speed, sliding_speed, FRONT_STIFFNESS, 0.0, FRONT_BRAKE_BIAS * brake
        )
        front_x = front_limit * (cos * longitudinal - sin * lateral)
        front_y = front_limit * (sin * longitudinal + cos * lateral)
        drive_force = throttle * compute_engine_force(vx, power) / rear_limit
        longitudinal, lateral = _compute_axle_force(vx, vy - axle_yaw_speed, REAR_STIFFNESS, drive_force, brake)
        rear_x = rear_limit * longitudinal
        rear_y = rear_limit * lateral

        drag = DRAG * jnp.sqrt(vx * vx + vy * vy)
        vx += dt * (front_x + rear_x - drag * vx) / MASS
        vy += dt * (front_y + rear_y - drag * vy) / MASS
        yaw_rate = car.yaw_rate + dt * HALF_WHEELBASE * (front_y - rear_y) / YAW_INERTIA
        x = car.x + dt * (car.cos * vx - car.sin * vy)
        y = car.y + dt * (car.sin * vx + car.cos * vy)
        # The Cayley transform is an exact rotation of the car's frame, so spinning cannot add speed.
        half_angle = dt * yaw_rate / 2
        rotation_cos = (1 - half_angle * half_angle) / (1 + half_angle * half_angle)
        rotation_sin = 2 * half_angle / (1 + half_angle * half_angle)
        return Car(
            x=x,
            y=y,
            cos=rotation_cos * car.cos - rotation_sin * car.sin,
            sin=rotation_sin * car.cos + rotation_cos * car.sin,
            forward_speed=rotation_cos * vx + rotation_sin * vy,
            lateral_speed=rotation_cos * vy - rotation_sin * vx,
            yaw_rate=yaw_rate,
        )

    car = jax.lax.fori_loop(0, SUBSTEPS, substep, car)
    inverse_norm = jax.lax.rsqrt(car.cos**2 + car.sin**2)
    return car._replace(cos=car.cos * inverse_norm, sin=car.sin * inverse_norm)


def _compute_axle_force(
    rolling_speed: FloatScalar,
    sliding_speed: FloatScalar,
    stiffness: float,
    drive_force: FloatScalar | float,
    brake: FloatScalar,
) -> tuple[FloatScalar, FloatScalar]:
    """Return the longitudinal and lateral force in the wheel's frame, as fractions of the axle's grip."""
    longitudinal = drive_force - brake * jnp.clip(2 * rolling_speed, -1.0, 1.0)
    lateral = -jnp.tanh(stiffness * sliding_speed / jnp.maximum(abs(rolling_speed), MIN_SLIP_SPEED))
    scale = jax.lax.rsqrt(jnp.maximum(longitudinal * longitudinal + lateral * lateral, 1.0))
    return longitudinal * scale, lateral * scale
