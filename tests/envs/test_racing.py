import jax
import jax.numpy as jnp
import numpy as np
import pytest

from manyways.core.errors import InputError
from manyways.core.palette import get_series_color
from manyways.envs.racing import PRESETS, Racing, physics, racing_lines, reference_action, rendering

CONTEXT = {"grip": 1.0, "power": 1.0}
SOLO = Racing.parse({"track": [0, 1, 2, 3]})
TRAFFIC = Racing.parse(PRESETS["racing/traffic"][1])
RESET = {env: jax.jit(lambda key, env=env: env.reset(key, CONTEXT)) for env in (SOLO, TRAFFIC)}
VIEW = jax.jit(lambda state: TRAFFIC.view(state).obs[0])


def compile_race(env):
    def run_race(state, grip, shift, scripted, actions):
        """Run the reference controller `shift` meters left of the centerline if `scripted`, else apply `actions`."""
        context = {"grip": grip, "power": 1.0}

        def step(state, action):
            shifted_state = state._replace(position=state.position._replace(offset=state.position.offset - shift))
            action = jnp.where(scripted, reference_action(env, shifted_state, context), action[None])
            state, outcome = env.step(state, action, jnp.zeros(0), context)
            return state, (state, jax.tree.map(lambda values: values[0], outcome))

        return jax.lax.scan(step, state, actions)[1]

    return jax.jit(run_race)


RACES = {env: compile_race(env) for env in (SOLO, TRAFFIC)}


def run_race(env, state, actions=None, grip=1.0, shift=0.0):
    script = np.broadcast_to(np.float32(0 if actions is None else actions), (750, 2))
    state = jax.tree.map(lambda new, old: np.asarray(new, old.dtype), state, reset_env(env))
    return jax.device_get(RACES[env](state, grip, shift, actions is None, script))


def reset_env(env, seed=0):
    return jax.device_get(RESET[env](jax.random.key(seed)))


def make_state(env, arc_length, offset=0.0, speed=20.0, turn=0.0):
    """Return a state on track 0, with the car rotated left of the road's direction by `turn`."""
    x, y, waypoint = env.tracks.to_cartesian(0, np.float32(arc_length), offset)
    heading = complex(waypoint.cos, waypoint.sin) * np.exp(1j * turn)
    state = reset_env(env)
    car = state.car._make(np.float32([x, y, heading.real, heading.imag, speed, 0, 0]))
    position = jax.device_get(env.tracks.project_point(0, x, y, np.float32(arc_length)))
    return state._replace(track=np.int32(0), origin=position.arc_length, car=car, position=position)


def get_feature(outcome, name):
    return outcome.features[:, SOLO.spec.features.index(name)]


def compute_ideal_lap_time(track, grip):
    """Return the lap time of a point mass on the centerline, with the front friction circle and the rear traction."""
    count = len(SOLO.tracks.centerlines[track])
    row_spacing = SOLO.tracks.lengths[track] / count
    waypoint = jax.device_get(SOLO.tracks.get_waypoint(track, row_spacing * np.arange(count))[0])
    limit = grip * physics.FRONT_FRICTION * physics.GRAVITY
    speed = 10.0
    seconds = []
    for row in np.arange(2 * count) % count:
        traction = max(limit**2 - (speed**2 * waypoint.curvature[row]) ** 2, 0) ** 0.5 / 2
        acceleration = min(traction, physics.POWER / physics.MASS / speed) - physics.DRAG * speed**2 / physics.MASS
        speed = min((speed**2 + 2 * acceleration * row_spacing) ** 0.5, grip**0.5 * waypoint.speed_limit[row])
        seconds.append(row_spacing / speed)
    return sum(seconds[count:])


@pytest.mark.parametrize("grip", [0.72, 1.1])
def test_reference_controller_laps_every_track_at_the_friction_limit(grip):
    starts = {int(state.track): state for state in (reset_env(SOLO, seed) for seed in range(24))}
    assert len(starts) == 4
    for track, state in starts.items():
        states, outcome = run_race(SOLO, state, grip=grip)
        assert states.timing.off_track[-1] == 0 and abs(states.position.offset[50:]).max() < 2
        assert states.timing.best_lap[-1] == pytest.approx(compute_ideal_lap_time(track, grip), rel=0.05)
        assert outcome.reward.sum() == pytest.approx(0.1 * states.distance[-1], rel=1e-4)


def test_lap_times_and_distance_agree_with_the_path_driven():
    states, _ = run_race(SOLO, make_state(SOLO, 30, speed=5.0))
    length, timing = SOLO.tracks.lengths[0], states.timing
    first, second = np.interp([length, 2 * length], states.distance, timing.time)
    assert timing.laps[-1] == 2 and first > second - first
    assert timing.last_lap[-1] == timing.best_lap[-1] == pytest.approx(second - first, abs=0.01)
    path = np.hypot(np.diff(states.car.x), np.diff(states.car.y)).sum()
    assert states.distance[-1] == pytest.approx(path, rel=0.01)


def test_driving_backward_over_the_start_line_gives_negative_reward():
    states, outcome = run_race(SOLO, make_state(SOLO, 10, turn=np.pi), (0, 0))
    assert states.position.arc_length[15] > SOLO.tracks.lengths[0] - 30
    assert outcome.reward[:16] == pytest.approx(-0.2, abs=0.01)
    assert states.timing.laps[15] == 0


@pytest.mark.parametrize("offset", [-4.0, 0.0])  # on the track, and partly on the grass
def test_circling_over_the_start_line_gives_no_net_reward(offset):
    states, outcome = run_race(SOLO, make_state(SOLO, 0, offset, speed=3.0), (1.0, 0.02))
    assert (abs(np.diff(states.position.arc_length)) > 100).sum() > 8
    assert (states.timing.off_track[-1] > 0) == (offset == 0)
    assert np.cumsum(outcome.reward).max() < 0.6 and states.timing.laps[-1] == 0


def test_cutting_a_corner_is_faster_but_gives_negative_reward():
    line = SOLO.tracks.centerlines[0]
    waypoint, _ = SOLO.tracks.get_waypoint(0, np.arange(len(line), dtype=np.float32))
    apex = int(np.argmax(waypoint.curvature))
    (x, x_end), (y, y_end), ends = SOLO.tracks.to_cartesian(0, np.float32([apex - 14, apex + 14]), 5.0)
    turn = np.angle(complex(x_end - x, y_end - y) / complex(ends.cos[0], ends.sin[0]))
    chord = run_race(SOLO, make_state(SOLO, apex - 14, offset=5.0, speed=14.0, turn=turn), (0, 0))
    road = run_race(SOLO, make_state(SOLO, apex - 14, speed=14.0))
    chord_steps, road_steps = ((states.distance > 28).argmax() + 1 for states, _ in (chord, road))
    off = chord[0].position.off_track_distance[:chord_steps] > 0
    assert off.any() and not off[-1] and not chord[1].terminated[:chord_steps].any()
    assert chord_steps < road_steps
    assert (chord[1].reward[:chord_steps][off] < 0).all()
    assert chord[1].reward[:chord_steps].sum() < 0 < road[1].reward[:chord_steps].sum()


def test_leaving_the_runoff_ends_the_race():
    states, outcome = run_race(SOLO, make_state(SOLO, 0, turn=0.5), (0, 0))
    end = outcome.terminated.argmax()
    assert states.position.off_track_distance[end - 1] <= SOLO.runoff < states.position.off_track_distance[end]
    assert outcome.reward[end] < -2 < outcome.reward[end - 1] < 0


def test_line_and_apex_features_follow_the_lateral_offset():
    state = make_state(SOLO, 0)
    left, right = (run_race(SOLO, state, shift=shift)[1] for shift in (3.0, -3.0))
    assert get_feature(left, "line").mean() > 0.35 and get_feature(right, "line").mean() < -0.35
    assert get_feature(left, "apex").mean() > 0.05 > -0.05 > get_feature(right, "apex").mean()  # track 0 turns left


def test_braking_feature_equals_the_brake_pedal():
    _, outcome = run_race(SOLO, make_state(SOLO, 0), (0, -0.4))
    assert get_feature(outcome, "braking") == pytest.approx(0.4)


def test_slip_feature_increases_in_a_spin():
    _, spin = run_race(SOLO, make_state(SOLO, 0), (0.5, 1))
    _, controlled = run_race(SOLO, make_state(SOLO, 0), shift=3.0)
    assert get_feature(spin, "slip")[:20].max() > 10 * get_feature(controlled, "slip").mean()


def replace_rivals(state, distance, offset, speed):
    """Set the first rivals to the given values, and move the others far ahead."""
    rivals = jax.tree.map(np.array, state.rivals)
    rivals.distance[:] = 200 + 20 * np.arange(8)
    for values, overrides in ((rivals.distance, distance), (rivals.offset, offset), (rivals.speed, speed)):
        values[: len(overrides)] = overrides
    rivals.lane[:] = rivals.offset / state.position.left_width
    return state._replace(rivals=rivals)


def test_a_rear_end_collision_equalizes_speeds_and_costs_reward():
    state = make_state(TRAFFIC, -30, speed=25.0)
    hit, outcome = run_race(TRAFFIC, replace_rivals(state, [5], [0], [10]), (0, 0))
    clear, free = run_race(TRAFFIC, replace_rivals(state, [5], [4], [10]), (0, 0))
    assert get_feature(outcome, "contact")[0] == 1 and not get_feature(free, "contact")[:10].any()
    shared = (clear.car.forward_speed[0] + clear.rivals.speed[0, 0]) / 2
    assert (hit.car.forward_speed[0], hit.rivals.speed[0, 0]) == pytest.approx((shared, shared), abs=0.05)
    assert outcome.reward[0] == pytest.approx(0.1 * (hit.distance[0] - 0.5), abs=1e-4)
    assert (hit.overtakes[9], clear.overtakes[9]) == (0, 1)


def test_a_side_collision_displaces_the_rival():
    state = replace_rivals(make_state(TRAFFIC, -30, turn=0.15), [0], [2.3], [20])
    states, outcome = run_race(TRAFFIC, state, (0, 0))
    assert get_feature(outcome, "contact")[:8].any() and states.rivals.offset[8, 0] > 3


def test_a_pushed_rival_changes_lane():
    states, outcome = run_race(TRAFFIC, replace_rivals(make_state(TRAFFIC, -60), [8], [0.2], [15]))
    assert get_feature(outcome, "contact")[:100].any() and states.overtakes[100] == 1


def test_reference_controller_overtakes_rivals_in_outer_lanes():
    state = reset_env(TRAFFIC)
    lanes = np.resize(np.float32([0.6, -0.6]), 8)
    state = state._replace(rivals=state.rivals._replace(lane=lanes, offset=6 * lanes))
    states, outcome = run_race(TRAFFIC, state)
    assert states.overtakes[-1] == (states.rivals.distance[-1] < states.distance[-1]).sum() >= 6
    assert not get_feature(outcome, "contact").any()


def test_nearest_rivals_are_observed_across_the_start_line_and_a_lap_apart():
    lap = TRAFFIC.tracks.lengths[0]
    state = make_state(TRAFFIC, -5, offset=1.0)
    obs = VIEW(replace_rivals(state, [30, 12 - lap, 45, -6, -20], [1, 3.5, 0, -4, 0], [20, 10, 0, 25, 0]))
    assert obs.shape == TRAFFIC.spec.observation_space.shape == SOLO.spec.observation_space.shape
    expected = [[1, 0.8, 0.5, -1], [1, 0.5, 0, 0], [1, 0.9, -1, 0.5]]
    np.testing.assert_allclose(obs[-12:].reshape(3, 4), expected, atol=1e-3)
    alone = VIEW(replace_rivals(state, [], [], []))
    np.testing.assert_allclose(alone, SOLO.view(make_state(SOLO, -5, offset=1.0)).obs[0], atol=1e-4)
    assert not alone[-12:].any()


@pytest.mark.parametrize("grip", [0.0, 1.0, 3.0])
def test_random_actions_keep_the_state_finite(grip):
    actions = np.random.default_rng(0).uniform(-1, 1, (75, 2)).repeat(10, axis=0)
    result = run_race(TRAFFIC, reset_env(TRAFFIC), actions, grip)
    assert all(np.isfinite(values).all() for values in jax.tree.leaves(result))


def count_pixels(image, color):
    return (image == tuple(bytes.fromhex(color[1:]))).all(axis=2).sum()


def test_a_frame_shows_the_car_and_its_rivals():
    state = make_state(TRAFFIC, 0)
    near, far = (TRAFFIC.draw(replace_rivals(state, [ahead], [2], [9]), CONTEXT) for ahead in (9, 150))
    assert (
        count_pixels(near, "#ffc933") > 50 and count_pixels(near, "#7fb2e5") > 50 and count_pixels(far, "#7fb2e5") == 0
    )


def test_racing_lines_show_each_run_and_its_braking():
    runs = {str(shift): run_race(SOLO, make_state(SOLO, 0), shift=shift)[0] for shift in (3.0, -3.0)}
    image = racing_lines(SOLO, runs, width=600)
    coasting = racing_lines(SOLO, {name: run._replace(pedal=0 * run.pedal) for name, run in runs.items()}, 600)
    assert count_pixels(image, get_series_color(1)) > 500
    assert count_pixels(image, rendering.BRAKING_COLOR) > count_pixels(coasting, rendering.BRAKING_COLOR) + 200


def test_racing_lines_rejects_runs_on_different_tracks():
    run, _ = run_race(SOLO, make_state(SOLO, 0))
    with pytest.raises(InputError, match="one track"):
        racing_lines(SOLO, {"first": run, "second": run._replace(track=run.track + 1)})
