"""Collecting, storing and reusing a run's report data."""

import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from probes import SMALL_PPO, CounterEnv
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from typer.testing import CliRunner

import manyways
from manyways.cli import app
from manyways.reports.report_data import ReportData
from manyways.reports.video_clips import ClipRecorder

RECORD_FILE_NAME = "record.safetensors"
MISSING_CLIP_TEXT = "No clip is recorded"


class FailingRenderEnv(CounterEnv):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def render(self):
        raise RuntimeError("simulated render failure")


@pytest.fixture
def skip_sampled_clips(monkeypatch):
    """The clips of latents that are not members take most of the time of a report."""
    monkeypatch.setattr(ClipRecorder, "record_samples", lambda self, latents: {})


@pytest.fixture(scope="module")
def exported_clips(cartpole_run, tmp_path_factory):
    """A family whose first member's name is a relative path, and the directory of its exported clips."""
    directory = tmp_path_factory.mktemp("export")
    family = manyways.load(shutil.copytree(cartpole_run, directory / "run"))
    family.rename(next(iter(family.members)), "../../up")
    manyways.report(family, clips=directory / "clips", env="cartpole")  # records without a time limit
    return family, directory / "clips"


@pytest.fixture
def family_without_env(cartpole_run_copy):
    family = manyways.load(cartpole_run_copy)
    family.config["env"] = "missing.py:make"
    family.save()
    return family


@pytest.fixture(scope="module")
def failing_render_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("failing_render")
    settings = SMALL_PPO | {"report": True, "tensorboard": True}
    with pytest.warns(match="shows feature plots: simulated render failure"):
        manyways.train(FailingRenderEnv, steps=320, quality=0, out=directory, settings=settings, progress=False)
    return directory


def test_clip_files_stay_in_the_output_directory(exported_clips):
    family, directory = exported_clips
    assert len(list(directory.iterdir())) == 2 * len(family.members)


def test_exported_clips_decode_to_a_complete_episode(exported_clips):
    _, directory = exported_clips
    with av.open(directory / "1-up.mp4") as video, Image.open(directory / "1-up.gif") as gif:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        # A CartPole episode has 200 steps, at 50 per second.
        assert video.duration / av.time_base == pytest.approx(4, abs=0.5)
        assert gif.n_frames > len(frames) / 2
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 100


def test_renaming_a_member_updates_the_page_without_the_environment(family_without_env, cartpole_run_copy):
    *_, name = family_without_env.members
    assert CliRunner().invoke(app, ["name", str(cartpole_run_copy), name, "renamed"]).exit_code == 0
    assert "<h3>renamed</h3>" in (cartpole_run_copy / "report.html").read_text()


@pytest.mark.usefixtures("skip_sampled_clips")
def test_new_member_has_no_clip_until_the_environment_is_given(family_without_env):
    family_without_env.add("new", [0.12, 0.34, 0.56])
    with pytest.warns(match="--env missing.py:make"):
        assert MISSING_CLIP_TEXT in manyways.report(family_without_env).read_text()
    assert MISSING_CLIP_TEXT not in manyways.report(family_without_env, env="cartpole").read_text()


@pytest.mark.usefixtures("skip_sampled_clips")
def test_report_data_is_stored_only_for_the_training_config(cartpole_run_copy):
    path = cartpole_run_copy / RECORD_FILE_NAME
    path.unlink()
    manyways.report(cartpole_run_copy, context={"gravity": 40})
    assert not path.exists()
    manyways.report(cartpole_run_copy, env="cartpole")
    assert path.exists()


@pytest.mark.usefixtures("skip_sampled_clips")
def test_page_for_another_environment_labels_the_results_of_selection(cartpole_run_copy):
    html = manyways.report(cartpole_run_copy, context={"gravity": 40}).read_text()
    assert 'id="other-env"' in html
    assert "measured by this report: " in html
    assert "in the environment of training: " in html


def test_notebook_html_includes_the_stored_clips(cartpole_run):
    assert "<video" in manyways.load(cartpole_run)._repr_html_()


def test_report_data_of_other_weights_is_ignored(cartpole_run):
    family = manyways.load(cartpole_run)
    family.policy.actor.network.head.bias[0] += 1
    assert ReportData.load(cartpole_run / RECORD_FILE_NAME, family) is None
    assert "<video" not in family._repr_html_()


def test_report_does_not_overwrite_another_file(cartpole_run_copy, tmp_path):
    path = tmp_path / "user.html"
    path.write_text("User content")
    with pytest.raises(manyways.InputError, match="would replace"):
        manyways.report(cartpole_run_copy, path)
    assert path.read_text() == "User content"


def test_render_failure_falls_back_to_feature_plots(failing_render_run):
    assert ReportData.load(failing_render_run / RECORD_FILE_NAME, manyways.load(failing_render_run)).clips


def test_page_of_a_run_without_selection_claims_no_members(failing_render_run):
    assert "<h1>No members have been selected or measured</h1>" in (failing_render_run / "report.html").read_text()


def test_metrics_are_written_to_tensorboard(failing_render_run):
    (event_file,) = (failing_render_run / "tensorboard").iterdir()
    events = LegacyEventFileLoader(str(event_file)).Load()
    logged = {(event.step, value.tag) for event in events for value in event.summary.value}
    *_, last_line = (failing_render_run / "metrics.jsonl").read_text().splitlines()
    assert (json.loads(last_line)["steps"], "return") in logged
