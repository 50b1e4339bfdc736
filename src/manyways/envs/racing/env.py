"""Racing as an `Env`: initial states, reward, termination and lap timing."""

from collections.abc import Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from manyways.core.env import Context, Env, Outcome, Range, Spec, View
from manyways.envs.racing import centerline, observation, physics, rendering, traffic, trajectory_plot
from manyways.envs.racing.physics import DT
from manyways.envs.racing.settings import RacingSettings
from manyways.envs.racing.state import Car, State, Timing, TrackPosition
from manyways.envs.racing.track_file import read_track
from manyways.envs.racing.tracks import MIN_ARC_SCALE, Tracks
from manyways.envs.scalar_types import BoolScalar, FloatScalar

REWARD_PER_METER = 0.1
GRASS_GRIP = 0.6
START_PACE = 0.6  # initial speed, as a fraction of the friction-limited speed
APEX_RADIUS = 50  # meters; the `apex` feature fades to 0 in turns wider than this


class Racing(RacingSettings, Env):
    @cached_property
    def tracks(self) -> Tracks:
        centerlines = [
            read_track(track, self.track_scale) if isinstance(track, str) else centerline.generate_centerline(track)
            for track in self.track
        ]
        return Tracks(centerlines)

    @cached_property
    def spec(self) -> Spec:
        _ = self.tracks  # raise for an invalid track file here, not inside a jitted function
        return Spec(
            observation_space=Box(-np.inf, np.inf, (observation.SIZE,), np.float32),
            action_space=Box(-1.0, 1.0, (2,), np.float32),
            max_steps=round(self.seconds / DT),
            features=("line", "apex", "slip", "braking", "contact"),
            contexts={"grip": Range(0.9, 1.1), "power": Range(0.9, 1.1)},
            fps=1 / DT,
            interpolate_frames=True,
        )

    def reset(self, key: PRNGKeyArray, context: Context) -> State:
        tracks = self.tracks
        zero = jnp.zeros(())
        # A single call to the random number generator, because each call adds much to the compile time.
        uniforms = jax.random.uniform(key, (3 + self.rivals,))
        track = jnp.minimum((uniforms[0] * len(self.track)).astype(jnp.int32), len(self.track) - 1)
        arc_length = self.random_start * uniforms[1] * tracks.get_length(track)
        waypoint, _ = tracks.get_waypoint(track, arc_length)
        offset = self.random_start * (uniforms[2] - 0.5) * jnp.minimum(waypoint.left_width, waypoint.right_width)
        x, y, _ = tracks.to_cartesian(track, arc_length, offset)
        speed = traffic.compute_start_speed(waypoint, START_PACE, context)
        car = Car(x, y, waypoint.cos, waypoint.sin, speed, zero, speed * waypoint.curvature)
        position = tracks.project_point(track, x, y, arc_length)

        spacing = jnp.minimum(self.rival_spacing, tracks.get_length(track) / (self.rivals + 1))
        ahead = spacing * jnp.arange(1, self.rivals + 1)
        rival_waypoints, _ = tracks.get_waypoint(track, arc_length + ahead)
        rivals = traffic.init_rivals(ahead, uniforms[3:], rival_waypoints, self.rival_pace, context)
        int_zero = jnp.zeros((), jnp.int32)
        timing = Timing(time=zero, laps=int_zero, lap_start_time=zero, last_lap=zero, best_lap=zero, off_track=zero)
        return State(
            track=track,
            origin=position.arc_length,
            distance=zero,
            car=car,
            position=position,
            rivals=rivals,
            timing=timing,
            overtakes=int_zero,
            pedal=zero,
            contact=jnp.zeros((), bool),
        )

    def view(self, state: State) -> View:
        return View(observation.compute_observation(self.tracks, state)[None], jnp.ones(1, bool))

    def step(
        self, state: State, action: Float[Array, "1 2"], noise: Float[Array, "0"], context: Context
    ) -> tuple[State, Outcome]:
        previous = state
        steer, pedal = action[0]
        grip = context["grip"] * jnp.where(state.position.off_track_distance > 0, GRASS_GRIP, 1.0)
        state = self._update_position(state, physics.step_car(state.car, steer, pedal, grip, context["power"]))
        if self.rivals:
            waypoint, _ = self.tracks.get_waypoint(state.track, state.origin + state.rivals.distance)
            state = state._replace(rivals=traffic.step_rivals(state.rivals, waypoint, self.rival_pace, context))
            car, rivals, contact = traffic.resolve_collisions(self.tracks, state)
            state = self._update_position(state, car)._replace(rivals=rivals, contact=contact)
            state = state._replace(overtakes=traffic.count_overtakes(self.tracks, state))

        car = state.car
        position = state.position
        progress = self.tracks.wrap_distance(state.track, position.arc_length - previous.position.arc_length)
        is_off_track = (previous.position.off_track_distance > 0) | (position.off_track_distance > 0)
        crashed = position.off_track_distance > self.runoff
        distance_driven = DT * jnp.sqrt(car.forward_speed**2 + car.lateral_speed**2)
        # Negative progress counts off the track too, or a circle that is half on the grass would have positive reward.
        off_track_progress = jnp.minimum(progress, 0.0) - self.off_track_cost * distance_driven
        net_progress = jnp.where(is_off_track, off_track_progress, progress)
        net_progress -= self.crash_cost * crashed + self.contact_cost * DT * state.contact

        track_length = self.tracks.get_length(state.track)
        timing = _update_timing(state.timing, previous.distance, state.distance, track_length, is_off_track)
        features = [
            *_compute_line_features(position),
            physics.compute_slip_angle(car),
            jnp.maximum(-pedal, 0.0),
            state.contact,
        ]
        outcome = Outcome(REWARD_PER_METER * net_progress[None], crashed[None], jnp.stack(features)[None])
        return state._replace(timing=timing, pedal=pedal), outcome

    def draw(self, state: State, context: Context) -> UInt8[np.ndarray, "height width 3"]:
        return rendering.render_frame(self.tracks, state)

    def draw_together(self, episodes: Mapping[str, State]) -> UInt8[np.ndarray, "height width 3"]:
        return trajectory_plot.racing_lines(self, episodes)

    def _update_position(self, state: State, car: Car) -> State:
        previous = state.position
        ahead = (car.x - state.car.x) * previous.cos + (car.y - state.car.y) * previous.sin
        estimate = previous.arc_length + ahead / jnp.maximum(1 - previous.curvature * previous.offset, MIN_ARC_SCALE)
        position = self.tracks.project_point(state.track, car.x, car.y, estimate)
        distance = state.distance + self.tracks.wrap_distance(state.track, position.arc_length - previous.arc_length)
        return state._replace(car=car, position=position, distance=distance)


def _compute_line_features(position: TrackPosition) -> tuple[FloatScalar, FloatScalar]:
    """Return the features `line` (1 at the left edge) and `apex` (1 at the inside edge of a turn)."""
    width = position.left_width + position.right_width
    lateral = (2 * position.offset - position.left_width + position.right_width) / width
    return lateral, lateral * jnp.clip(APEX_RADIUS * position.curvature, -1.0, 1.0)


def _update_timing(
    timing: Timing, previous_distance: FloatScalar, distance: FloatScalar, length: FloatScalar, is_off_track: BoolScalar
) -> Timing:
    # The finish is one track length beyond the last one, so crossing the same line again completes no lap.
    finish_distance = (timing.laps + 1) * length
    is_lap_complete = distance >= finish_distance
    step_distance = jnp.maximum(distance - previous_distance, 1e-6)
    finish_time = timing.time + DT * (finish_distance - previous_distance) / step_distance
    lap_time = finish_time - timing.lap_start_time
    is_best_lap = is_lap_complete & ((timing.laps == 0) | (lap_time < timing.best_lap))
    return Timing(
        time=timing.time + DT,
        laps=timing.laps + is_lap_complete,
        lap_start_time=jnp.where(is_lap_complete, finish_time, timing.lap_start_time),
        last_lap=jnp.where(is_lap_complete, lap_time, timing.last_lap),
        best_lap=jnp.where(is_best_lap, lap_time, timing.best_lap),
        off_track=timing.off_track + DT * is_off_track,
    )
