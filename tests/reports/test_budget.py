"""What a report records within its time limit, and the timing of its videos."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageSequence
from probes import CounterEnv
from synthetic_reports import MEMBER_LATENTS, build_cartpole_spec, make_family, make_untrained_family

from manyways.builders.run_spec import build_run_spec
from manyways.reports.budget import plan_episodes
from manyways.reports.family_page import render_family_page
from manyways.reports.feature_sections import list_targets
from manyways.reports.labels import get_member_letter
from manyways.reports.report_data import ReportData
from manyways.reports.video import convert_mp4_to_gif, encode_mp4
from manyways.reports.video_clips import MEMBER_LIMITS, FrameCost, plan_clip


class NoFrameRateEnv(CounterEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": None}  # noqa: RUF012

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def python_task():
    return build_run_spec(NoFrameRateEnv, {}).task


def set_step_seconds(task, step_seconds):
    return replace(task, env_factory=replace(task.env_factory, step_seconds=step_seconds))


def test_episodes_scale_with_those_of_selection():
    task = build_cartpole_spec().task
    plans = [plan_episodes(make_untrained_family(task, selection_episodes=count), task, 0, 4) for count in (240, 1440)]
    # A quarter of them, for the sampled latents and two references.
    assert plans == [(8, 6, True), (16, 20, True)]


def test_episodes_scale_with_the_time_limit(python_task):
    task = set_step_seconds(python_task, 0.97e-3)
    family = make_untrained_family(task, episode_length=100)
    # An episode takes 0.1 s, and episodes get 40% of the limit.
    assert [plan_episodes(family, task, 0, limit) for limit in (10, 46)] == [(8, 6, False), (16, 10, True)]


def test_slow_environment_is_not_opened_and_the_page_uses_the_stored_results(python_task, tmp_path):
    def fail_to_open(num_envs):
        pytest.fail("the environment was opened")

    task = replace(python_task, env_factory=replace(python_task.env_factory, step_seconds=1.0, open=fail_to_open))
    family = make_family()
    ReportData.collect(family, task, with_clips=True, time_limit=4).save(tmp_path / "record.safetensors")
    report_data = ReportData.load(tmp_path / "record.safetensors", family)
    assert (report_data.evaluation_data, report_data.clips) == (None, {})
    assert "return 195.0 ± 0.5 on 400 episodes" in render_family_page(family, report_data, [])


def test_members_that_selection_measured_are_not_evaluated_again(python_task):
    family = make_untrained_family(python_task, episode_length=3)
    family.add("measured", make_family().members["m1"])
    family.add("unmeasured", MEMBER_LATENTS[1])
    data = ReportData.collect(family, python_task, with_clips=False, time_limit=4).evaluation_data
    assert list(data.get_member_indices(family)) == ["unmeasured"]


def test_environment_with_render_fps_none_gets_clips(python_task):
    family = make_untrained_family(python_task, episode_length=3)
    family.add("member", MEMBER_LATENTS[1])
    assert ReportData.collect(family, python_task, with_clips=True).has_member_clips(family)


@pytest.mark.parametrize(
    ("seconds", "cost", "expected"),
    [
        (2.0, FrameCost(stepping=1 / 512, rendering=3 / 512), (256, 1)),
        (0.5, FrameCost(stepping=1 / 512, rendering=3 / 512), (51, 2)),  # skips frames to cover the episode
        (0.5, FrameCost(stepping=3 / 512, rendering=1 / 512), (64, 1)),  # skipping would save little
    ],
)
def test_clip_length_fits_its_seconds(seconds, cost, expected):
    assert plan_clip(seconds, cost, episode_frames=100, fps=20, limits=MEMBER_LIMITS)[:2] == expected


@pytest.mark.parametrize("fps", [4, 15, 17, 21, 30])
def test_gif_has_the_duration_of_its_clip(fps):
    frames = (np.tile(np.arange(32)[:, None, None] < index, (1, 32, 3)) * np.uint8(255) for index in range(fps))
    with Image.open(io.BytesIO(convert_mp4_to_gif(encode_mp4(frames, fps, 32)))) as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 1000


def test_slider_targets_stay_within_the_range():
    rng = np.random.default_rng(0)
    for low, width in rng.normal(size=(200, 2)) * 10.0 ** rng.integers(-4, 5, (200, 1)):
        targets = list_targets(low, low + abs(width))
        assert low <= min(targets) < max(targets) <= low + abs(width)


def test_member_letters_continue_after_z():
    assert [get_member_letter(index) for index in (0, 25, 26, 27, 52)] == ["A", "Z", "AA", "AB", "BA"]
