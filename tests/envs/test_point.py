import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from manyways.core.errors import InputError
from manyways.envs.point import GOOD_ROUTES, ROUTES, Point, field, route

ENV = Point()
EPISODES = 64


@jax.jit
def run_episodes(lane, wind, wait_steps=0, random=False):
    """Run a controller that waits, then takes the lane at y = `lane`. Return the returns, positions and live mask."""
    context = {"wind": wind}

    def run_episode(key):
        def step(carry, inputs):
            state, live = carry
            time, noise = inputs
            x, y = state.position
            y_velocity = state.velocity[1]
            target = jnp.where(x < field.OBSTACLE_HALF_LENGTH - 0.05, lane, 0.0)
            steer = jnp.clip(12 * (target - y) - y_velocity - wind, -1, 1)
            # Stop before a lane's entrance, and before the goal, until aligned with it.
            is_misaligned = (abs(target - y) > 0.15) & ((abs(x + 0.45) < 0.1) | (x > 0.85))
            action = jnp.where(random, noise, jnp.stack([1.0 * ((time >= wait_steps) & ~is_misaligned), steer]))
            state, outcome = ENV.step(state, action[None], jnp.zeros(0), context)
            return (state, live & ~outcome.terminated[0]), (outcome.reward[0], outcome.features[0], live)

        start, actions = jax.random.split(key)
        noise = jax.random.uniform(actions, (ENV.steps, 2), minval=-1)
        carry = ENV.reset(start, context), True
        _, (rewards, positions, live) = jax.lax.scan(step, carry, (jnp.arange(ENV.steps), noise))
        return jnp.sum(rewards * live), positions, live

    return jax.vmap(run_episode)(jax.random.split(jax.random.key(0), EPISODES))


def compute_mean_return(lane, wind, wait_steps=0, random=False):
    return float(run_episodes(lane, wind, wait_steps, random)[0].mean())


def compute_route_qualities(wind):
    random_return = compute_mean_return(0.0, wind, random=True)
    gains = {name: compute_mean_return(lane, wind) - random_return for name, lane in ROUTES.items()}
    return {name: gain / max(gains.values()) for name, gain in gains.items()}


@pytest.mark.parametrize("wind", [-0.25, 0.0, 0.25])
def test_four_routes_have_equal_quality_and_mud_has_less(wind):
    quality = compute_route_qualities(wind)
    assert min(quality[name] for name in GOOD_ROUTES) > 0.98
    assert 0.1 < quality["mud"] < 0.55


def test_routes_are_named_and_differ_in_mean_position():
    means = []
    for name, lane in ROUTES.items():
        _, positions, live = jax.device_get(run_episodes(lane, 0.0, 0, False))
        assert not live[:, -1].any()
        assert {route(path[alive]) for path, alive in zip(positions, live, strict=True)} == {name}
        means.append([path[alive, 1].mean() for path, alive in zip(positions, live, strict=True)])
    for south, north in itertools.pairwise(means):
        assert min(north) - max(south) > 0.1


def test_a_path_that_never_crosses_has_no_route():
    assert route([[-1.0, 0.0], [-0.5, 0.4]]) is None


def test_each_idle_step_costs_step_cost():
    loss = compute_mean_return(0.15, 0.0) - compute_mean_return(0.15, 0.0, wait_steps=10)
    assert loss == pytest.approx(10 * ENV.step_cost, abs=0.05)


@pytest.mark.parametrize("wind", [0.0, 0.8, -3.0])
def test_the_mass_never_penetrates_an_obstacle(wind):
    for lane in (0.0, 0.3, 0.75):  # the first two aim at obstacles
        x, y = np.moveaxis(np.asarray(run_episodes(lane, wind, 0, False)[1]), -1, 0)
        gaps = np.hypot(np.maximum(abs(x) - field.OBSTACLE_HALF_LENGTH, 0)[..., None], y[..., None] - field.OBSTACLE_Y)
        assert gaps.min() > field.OBSTACLE_RADIUS - 1e-3
        between = (abs(x[:, 1:]) < field.OBSTACLE_HALF_LENGTH) & (abs(x[:, :-1]) < field.OBSTACLE_HALF_LENGTH)
        assert not np.diff(np.searchsorted(field.OBSTACLE_Y, y))[between].any()


def test_wind_outside_the_training_range_is_not_clipped():
    start = ENV.reset(jax.random.key(0), {})
    for wind in (0.1, 2.0):
        state, _ = ENV.step(start, jnp.zeros((1, 2)), jnp.zeros(0), {"wind": wind})
        np.testing.assert_allclose(ENV.view(state).obs[0, 2:], [0, 0.3 * wind], atol=1e-5)


def test_frame_shows_the_mass_at_its_position():
    state = jax.device_get(ENV.reset(jax.random.key(0), {}))
    frame = ENV.draw(state._replace(position=np.array([0.7, 0.5])), {"wind": 0.2})
    rows, columns = np.nonzero((frame == (0xD9, 0x48, 0x1C)).all(-1))
    assert (rows.mean(), columns.mean()) == pytest.approx((66, 370), abs=1.5)


def test_invalid_setting_error_names_the_key():
    with pytest.raises(InputError, match="mud_cost"):
        Point.parse({"mud_cost": -1})
