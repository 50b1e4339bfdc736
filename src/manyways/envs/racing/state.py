"""The state of a race, in meters, seconds and radians. Left and counterclockwise are positive."""

from typing import NamedTuple

from jaxtyping import Array, Float

from manyways.envs.scalar_types import BoolScalar, FloatScalar, IntScalar
from manyways.numerics.stored_keys import stored_keys


@stored_keys("x", "y", "cos", "sin", "forward", "sideways", "yaw_rate")
class Car(NamedTuple):
    x: FloatScalar
    y: FloatScalar
    cos: FloatScalar  # of the heading; storing a unit vector avoids trigonometry in each substep
    sin: FloatScalar
    forward_speed: FloatScalar  # velocity in the car's frame
    lateral_speed: FloatScalar
    yaw_rate: FloatScalar


@stored_keys("along", "offset", "cos", "sin", "left", "right", "curvature")
class TrackPosition(NamedTuple):
    """A car's position in track coordinates."""

    arc_length: FloatScalar  # along the centerline from the start line, within one lap
    offset: FloatScalar  # from the centerline
    cos: FloatScalar  # of the centerline's direction there
    sin: FloatScalar
    left_width: FloatScalar  # the track's width on each side
    right_width: FloatScalar
    curvature: FloatScalar

    @property
    def off_track_distance(self) -> FloatScalar:
        """The distance beyond the nearer edge; negative on the track."""
        return abs(self.offset - (self.left_width - self.right_width) / 2) - (self.left_width + self.right_width) / 2


@stored_keys("distance", "speed", "offset", "drift", "lane")
class Rivals(NamedTuple):
    """The scripted cars, in track coordinates."""

    distance: Float[Array, " rivals"]  # along the centerline, from the agent's start
    speed: Float[Array, " rivals"]
    offset: Float[Array, " rivals"]
    lateral_speed: Float[Array, " rivals"]  # the rate of change of `offset`
    lane: Float[Array, " rivals"]  # the target offset, as a fraction of the width on that side


@stored_keys("time", "laps", "lap_began", "last_lap", "best_lap", "off_track")
class Timing(NamedTuple):
    """A lap is one track length from where the car started, so the first includes the rolling start."""

    time: FloatScalar
    laps: IntScalar
    lap_start_time: FloatScalar
    last_lap: FloatScalar  # seconds; 0 until a lap is complete
    best_lap: FloatScalar  # likewise
    off_track: FloatScalar  # seconds


@stored_keys("track", "origin", "distance", "car", "place", "rivals", "timing", "overtakes", "pedal", "contact")
class State(NamedTuple):
    track: IntScalar  # an index into the setting `track`
    origin: FloatScalar  # `position.arc_length` at the start
    distance: FloatScalar  # net progress along the centerline
    car: Car
    position: TrackPosition
    rivals: Rivals
    timing: Timing
    overtakes: IntScalar  # positions gained minus positions lost; lapping a rival counts again
    pedal: FloatScalar  # of the last action; used only for rendering
    contact: BoolScalar
