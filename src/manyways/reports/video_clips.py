"""Video clips of latents within a time limit, and the overlay of the members' trajectories."""

import io
import itertools
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree
from PIL import Image

from manyways.core.task import Task
from manyways.reports.episode_recorder import EpisodeRecorder, get_steps_per_frame
from manyways.reports.feature_plots import FeatureAxes, FeatureSeries, render_feature_frames
from manyways.reports.final_positions import tile_final_positions
from manyways.reports.video import Frame, encode_mp4

Latent = Float[np.ndarray, " latent"]

MAX_CLIPS = 48
_DEFAULT_SECONDS = 8.0  # the target if there is no time limit
_MEMBER_TIME_FRACTION = 0.7  # the overlay and the sampled latents take the rest
_MIN_MEMBER_TIME_FRACTION = 0.5  # of the total, however long compilation takes
_ENCODING_SECONDS_PER_FRAME = 0.002
_TIMED_FRAME_COUNT = 5
_MIN_FRAMES = 5  # a shorter clip is not worth recording
_MIN_FPS_FOR_FRAME_SKIP = 15
_MAX_OVERLAY_FRAMES = 5000
_OVERLAY_PROBE_FRAMES = 2
_NEGLIGIBLE_SECONDS = 1.0  # final positions that take less are shown even if compilation has used up the time limit
_FINAL_POSITION_SECONDS = 2  # a turn-based game's clip shows its last frame for this long before it loops


class ClipLimits(NamedTuple):
    min_frames: int  # applies only if there is no time limit
    max_frames: int
    max_size: int  # in pixels


MEMBER_LIMITS = ClipLimits(min_frames=100, max_frames=400, max_size=480)
SAMPLE_LIMITS = ClipLimits(min_frames=30, max_frames=200, max_size=360)


class FrameCost(NamedTuple):
    """Seconds for one frame."""

    stepping: float
    rendering: float  # includes encoding


class ClipSpec(NamedTuple):
    frame_count: int
    stride: int  # every `stride`-th frame is kept
    max_size: int


def can_afford_clips(task: Task, member_count: int, step_seconds: float, time_limit: float | None) -> bool:
    """Whether stepping alone leaves time for the shortest clip of every member."""
    frame_count = _TIMED_FRAME_COUNT + member_count * _MIN_FRAMES
    return time_limit is None or frame_count * get_steps_per_frame(task) * step_seconds <= time_limit


def plan_clip(seconds: float, cost: FrameCost, episode_frames: float, fps: float, limits: ClipLimits) -> ClipSpec:
    """Return the longest clip that takes `seconds` to record, of an episode with `episode_frames` frames."""

    def count_frames(stride: int) -> int:
        return int(min(seconds / (stride * cost.stepping + cost.rendering), limits.max_frames))

    # At half the frame rate, the same rendering time covers twice as much of the episode.
    is_truncated = count_frames(1) < min(episode_frames, limits.max_frames)
    stride = 2 if is_truncated and fps > _MIN_FPS_FOR_FRAME_SKIP and cost.rendering > cost.stepping else 1
    return ClipSpec(count_frames(stride), stride, limits.max_size)


class ClipRecorder:
    """Records a report's clips, which share `time_limit` seconds. Call `record_members` first.

    If the environment cannot render, the clips show feature plots. Results are MP4 files, by the keys of `latents`.
    """

    def __init__(self, recorder: EpisodeRecorder, episode_length: float, time_limit: float | None) -> None:
        self._recorder = recorder
        spec = recorder.task.spec
        env_step_count = episode_length * (spec.agents if spec.turn_based else 1)
        self._episode_frames = env_step_count / get_steps_per_frame(recorder.task)
        self._has_time_limit = time_limit is not None
        self._total_seconds = _DEFAULT_SECONDS if time_limit is None else time_limit
        self._deadline = time.perf_counter() + self._total_seconds
        self._can_render = True
        self._frame_cost: FrameCost | None = None
        self._feature_axes: FeatureAxes | None = None
        self._clip_count = 0

    def record_members(self, latents: Mapping[int, Latent]) -> dict[int, bytes]:
        """Record clips of equal length, so that they can be compared, or none if the shortest would take too long."""
        latents = dict(itertools.islice(latents.items(), MAX_CLIPS))
        if not latents:
            return {}
        self._measure_frame_cost(next(iter(latents.values())))  # compiles, which takes part of the time
        remaining_seconds = self._deadline - time.perf_counter()
        seconds = max(_MEMBER_TIME_FRACTION * remaining_seconds, _MIN_MEMBER_TIME_FRACTION * self._total_seconds)
        spec = self._plan_clips(latents, seconds, MEMBER_LIMITS)
        if spec.frame_count < _MIN_FRAMES:
            return {}
        return self._record_clips(latents, spec)

    def record_samples(self, latents: Mapping[int, Latent]) -> dict[int, bytes]:
        """Record as many clips as the remaining time allows."""
        latents = dict(itertools.islice(latents.items(), MAX_CLIPS - self._clip_count))
        if not latents or self._is_out_of_time():
            return {}
        spec = self._plan_clips(latents, self._deadline - time.perf_counter(), SAMPLE_LIMITS)
        spec = spec._replace(frame_count=max(spec.frame_count, SAMPLE_LIMITS.min_frames))
        clips: dict[int, bytes] = {}
        for index, latent in latents.items():
            cost = self._measure_frame_cost(latent)
            if self._is_out_of_time(spec.frame_count * (spec.stride * cost.stepping + cost.rendering)):
                break
            clips |= self._record_clips({index: latent}, spec)
        return clips

    def render_overlay(self, latents: Mapping[str, Latent]) -> bytes | None:
        """Return a PNG with one labeled episode per latent, or None if the environment or the time allows none.

        It shows the trajectories or, in a turn-based game that draws none, the final positions.
        """
        task = self._recorder.task
        if not latents or not self._can_render or not (task.env_factory.is_jittable or task.spec.turn_based):
            return None
        first_latent = next(iter(latents.values()))
        # A truncated trajectory would misrepresent its member, so the overlay is complete or absent.
        frame_count = len(latents) * min(self._episode_frames, _MAX_OVERLAY_FRAMES)
        seconds = frame_count * self._measure_frame_cost(first_latent).stepping
        is_negligible = task.spec.turn_based and seconds < _NEGLIGIBLE_SECONDS
        if not is_negligible and self._is_out_of_time(seconds):
            return None
        pixels = self._render_trajectories(latents)
        if pixels is None and task.spec.turn_based:
            pixels = self._render_final_positions(latents)
        if pixels is None:
            return None
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        return buffer.getvalue()

    def _render_trajectories(self, latents: Mapping[str, Latent]) -> Frame | None:
        env = self._recorder.task.env_factory.jax_env
        if env is None:
            return None
        first_label, first_latent = next(iter(latents.items()))
        if env.draw_together({first_label: self._record_env_states(first_latent, _OVERLAY_PROBE_FRAMES)}) is None:
            return None
        return env.draw_together(
            {label: self._record_env_states(latent, _MAX_OVERLAY_FRAMES) for label, latent in latents.items()}
        )

    def _render_final_positions(self, latents: Mapping[str, Latent]) -> Frame | None:
        images = {}
        for label, latent in latents.items():
            *_, last_frame = self._recorder.iterate_frames(latent)
            try:
                image = self._recorder.render(last_frame)
            except Exception as error:
                self._disable_rendering(error)
                return None
            if image is None:
                return None
            images[label] = image
        return tile_final_positions(images)

    def _is_out_of_time(self, required_seconds: float = 0.0) -> bool:
        return self._has_time_limit and time.perf_counter() + required_seconds > self._deadline

    def _plan_clips(self, latents: Mapping[int, Latent], seconds: float, limits: ClipLimits) -> ClipSpec:
        cost = self._measure_frame_cost(next(iter(latents.values())))
        seconds_per_clip = seconds / len(latents)
        if not self._has_time_limit:
            seconds_per_clip = max(seconds_per_clip, limits.min_frames * sum(cost))
        return plan_clip(seconds_per_clip, cost, self._episode_frames, self._recorder.fps, limits)

    def _measure_frame_cost(self, latent: Latent) -> FrameCost:
        if self._frame_cost is not None:
            return self._frame_cost
        stepping_seconds = []
        rendering_seconds = []
        start_time = time.perf_counter()
        for frame in itertools.islice(self._recorder.iterate_frames(latent), _TIMED_FRAME_COUNT):
            stepped_time = time.perf_counter()
            stepping_seconds.append(stepped_time - start_time)
            try:
                self._can_render = self._can_render and self._recorder.render(frame) is not None
            except Exception as error:
                self._disable_rendering(error)
            start_time = time.perf_counter()
            rendering_seconds.append(start_time - stepped_time)
        # The minimum excludes compilation and window creation. Frame 0 is a reset, not a step.
        stepping = min(stepping_seconds[1:], default=0.0)
        self._frame_cost = FrameCost(stepping, min(rendering_seconds) + _ENCODING_SECONDS_PER_FRAME)
        return self._frame_cost

    def _disable_rendering(self, error: Exception) -> None:
        """Graphics libraries share no exception type, and the report must still be written."""
        self._can_render = False
        message = f"Rendering {self._recorder.task.name} failed, so the report shows feature plots: {error}"
        warnings.warn(message, stacklevel=2)

    def _record_clips(self, latents: Mapping[int, Latent], spec: ClipSpec) -> dict[int, bytes]:
        self._clip_count += len(latents)
        fps = self._recorder.fps / spec.stride
        if self._can_render:
            try:
                return {
                    index: encode_mp4(self._render_frames(latent, spec), fps, spec.max_size)
                    for index, latent in latents.items()
                }
            except Exception as error:
                self._disable_rendering(error)
        series = {index: self._record_features(latent, spec) for index, latent in latents.items()}
        if self._feature_axes is None:
            self._feature_axes = FeatureAxes.fit(list(series.values()), self._recorder.task.feature_names)
        return {
            index: encode_mp4(render_feature_frames(features, self._feature_axes), fps, spec.max_size)
            for index, features in series.items()
        }

    def _render_frames(self, latent: Latent, spec: ClipSpec) -> Iterator[Frame]:
        frames = itertools.islice(self._recorder.iterate_frames(latent), 0, None, spec.stride)
        image = None
        for frame in itertools.islice(frames, spec.frame_count):
            image = self._recorder.render(frame)
            if image is None:
                raise ValueError("render() returned None during an episode; expected an RGB array.")
            yield image
        if self._recorder.task.spec.turn_based and image is not None:
            yield from [image] * round(_FINAL_POSITION_SECONDS * self._recorder.fps / spec.stride)

    def _record_features(self, latent: Latent, spec: ClipSpec) -> FeatureSeries:
        # Frame 0 is the start state, which has no features.
        stop = spec.frame_count * spec.stride + 1
        frames = itertools.islice(self._recorder.iterate_frames(latent), 1, stop, spec.stride)
        features = np.array([frame.features for frame in frames if frame.features is not None])
        return features.reshape(-1, len(self._recorder.task.feature_names))

    def _record_env_states(self, latent: Latent, max_frames: int) -> PyTree:
        """Return the environment states of one episode, with a leading time axis."""
        frames = itertools.islice(self._recorder.iterate_frames(latent), max_frames)
        states = [jax.device_get(frame.rollout_state.env_state) for frame in frames]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *states)
