"""The car model against closed-form solutions, on an infinite flat road."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from manyways.envs.racing import physics
from manyways.envs.racing.state import Car

TIMES = physics.DT * np.arange(1, 901)


@jax.jit
def _simulate(speed, grip, power, steer, pedal, hold_speed, target_slip):
    def step(car, time):
        steering = steer[0] + time * steer[1]
        # With `target_slip`, countersteer to keep that slip angle.
        # With `hold_speed`, control the throttle to keep the speed.
        slip = jnp.arctan2(-car.lateral_speed, car.forward_speed)
        countersteer = (target_slip - 2 * slip - 0.3 * car.yaw_rate + 0.3) / physics.compute_max_steering_angle(
            car.forward_speed
        )
        steering = jnp.where(target_slip > 0, jnp.clip(countersteer, -1, 1), steering)
        throttle = jnp.where(hold_speed, jnp.clip(0.3 * (speed - car.forward_speed), 0, 0.2 * grip), pedal)
        car = physics.step_car(car, steering, throttle, grip, power)
        return car, car

    return jax.lax.scan(step, Car(*jnp.array([0, 0, 1, 0, speed, 0, 0])), TIMES)[1]


def simulate(speed, grip=1.0, power=1.0, steer=0.0, steer_rate=0.0, pedal=0.0, hold_speed=False, target_slip=0.0):
    return jax.device_get(_simulate(float(speed), grip, power, (steer, steer_rate), pedal, hold_speed, target_slip))


def compute_speed(car):
    return np.hypot(car.forward_speed, car.lateral_speed)


@pytest.mark.parametrize(("grip", "power"), [(1.0, 0.5), (1.0, 1.0), (1.0, 1.5), (0.7, 1.0), (0.2, 1.0)])
def test_top_speed_is_where_drag_meets_power_or_traction(grip, power):
    by_power = (power * physics.POWER / physics.DRAG) ** (1 / 3)
    by_traction = (grip * physics.REAR_FRICTION * physics.MASS * physics.GRAVITY / 2 / physics.DRAG) ** 0.5
    top_speed = simulate(30, grip, power, pedal=1.0).forward_speed[-1]
    assert top_speed == pytest.approx(min(by_power, by_traction), rel=0.005)


@pytest.mark.parametrize("grip", [0.5, 1.0, 1.4])
@pytest.mark.parametrize("speed", [25, 55])
def test_braking_distance_matches_the_closed_form(grip, speed):
    force = grip * (physics.FRONT_FRICTION + physics.REAR_FRICTION) / 2 * physics.MASS * physics.GRAVITY
    expected = physics.MASS / (2 * physics.DRAG) * np.log1p(physics.DRAG * speed**2 / force)
    car = simulate(speed, grip, pedal=-1.0)
    assert car.x[-1] == pytest.approx(expected, rel=0.02)
    assert abs(car.forward_speed[-1]) < 1e-3  # the brake is not a reverse gear


@pytest.mark.parametrize("grip", [0.5, 1.0, 1.4])
def test_the_cornering_limit_is_the_front_tire_friction(grip):
    car = simulate(25 * grip**0.5, grip, steer_rate=0.01, hold_speed=True)
    lateral = car.forward_speed * car.yaw_rate
    # A saturated front tire pushes at right angles to its wheel, so the cosine of the wheel's angle is lost.
    friction = grip * physics.FRONT_FRICTION * physics.GRAVITY
    wheel = 0.01 * TIMES[-1] * physics.compute_max_steering_angle(car.forward_speed[-1])
    assert lateral[-1] == pytest.approx(friction * np.cos(wheel), rel=0.02)
    assert 0.94 * friction < lateral.max() < friction
    # Understeer: past the limit, more steering turns the car no harder.
    assert lateral[-1] < lateral.max() and physics.compute_slip_angle(car).max() < 0.15


def test_gentle_steering_follows_the_linear_bicycle_model():
    car = simulate(20, steer=0.02, hold_speed=True)
    speed = car.forward_speed[-1]
    front, rear = physics.FRONT_FRICTION * physics.FRONT_STIFFNESS, physics.REAR_FRICTION * physics.REAR_STIFFNESS
    understeer = (1 / front - 1 / rear) / physics.GRAVITY
    expected = (
        speed * 0.02 * physics.compute_max_steering_angle(speed) / (2 * physics.HALF_WHEELBASE + understeer * speed**2)
    )
    assert car.yaw_rate[-1] == pytest.approx(expected, rel=0.02)


def test_full_throttle_in_a_bend_spins_the_car_and_coasting_does_not():
    assert physics.compute_slip_angle(simulate(18, steer=0.4, pedal=1.0))[:40].max() > 1.2
    assert physics.compute_slip_angle(simulate(18, steer=0.4)).max() < 0.15


def test_countersteering_holds_a_drift():
    car = simulate(15, pedal=0.7, target_slip=0.45)
    slip = np.degrees(physics.compute_slip_angle(car))[100:]
    assert slip.min() > 15 and np.ptp(slip) < 3 and compute_speed(car)[100:].min() > 12


@pytest.mark.parametrize("grip", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("pedal", [0.0, -0.5])
def test_kinetic_energy_never_increases_without_throttle(grip, pedal):
    car = simulate(50, grip, steer=1.0, steer_rate=-0.02, pedal=pedal)
    energy = physics.MASS * compute_speed(car) ** 2 + physics.YAW_INERTIA * car.yaw_rate**2
    assert np.diff(energy).max() < 1e-6 * energy[0]
