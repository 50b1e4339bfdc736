import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from manyways import InputError
from manyways.builders.run_spec import build_evaluation_task, build_run_spec, load_run_spec, matches_stored_config
from manyways.config import file_references
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory

ORIGINAL_RADIUS = 100
OTHER_RADIUS = 200


def write_track(path, radius):
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    rows = [f"{radius * np.cos(angle)},{radius * np.sin(angle)},6,6" for angle in angles]
    Path(path).write_text("\n".join(["x_m,y_m,w_tr_right_m,w_tr_left_m", *rows]))


def get_track_radius(task):
    return round(float(task.env_factory.jax_env.tracks.get_length(0)) / (2 * np.pi), -1)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A directory with a track and the config of a run on it. The working directory has another track.csv."""
    for name, radius in (("project", ORIGINAL_RADIUS), ("other", OTHER_RADIUS)):
        (tmp_path / name).mkdir()
        write_track(tmp_path / name / "track.csv", radius)
    monkeypatch.chdir(tmp_path / "project")
    Path("run").mkdir()
    Path("run/config.toml").write_text(build_run_spec("racing", {"env_args": {"track": "track.csv"}}).config.as_toml())
    monkeypatch.chdir(tmp_path / "other")
    return tmp_path / "project"


def load_stored_spec(project):
    return load_run_spec(RunDirectory(project / "run"), {})


@pytest.fixture
def family(project):
    racing_family = Family.load(Path(__file__).parents[1] / "stored/format-1/racing-duplex")
    return Family(racing_family.policy, load_stored_spec(project).config.as_dict())


def test_resume_uses_the_recorded_file_in_a_directory_with_another(project):
    assert get_track_radius(load_stored_spec(project).task) == ORIGINAL_RADIUS


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, ORIGINAL_RADIUS), ({"env_args": {"track": "track.csv"}}, OTHER_RADIUS)]
)
def test_evaluation_uses_the_recorded_file_unless_one_is_named(overrides, expected, family):
    assert get_track_radius(build_evaluation_task(family, overrides, "eval")) == expected


def test_another_file_of_the_same_name_is_another_environment(family, project, monkeypatch):
    overrides = {"env_args": {"track": "track.csv"}}
    assert not matches_stored_config(family, overrides)
    monkeypatch.chdir(project)
    assert matches_stored_config(family, overrides)


def test_changed_file_gives_a_warning(project):
    write_track(project / "track.csv", OTHER_RADIUS)
    with pytest.warns(UserWarning, match=r"project/track\.csv has changed"):
        load_stored_spec(project)


def test_another_file_never_replaces_a_missing_one(project):
    (project / "track.csv").unlink()
    with pytest.raises(InputError, match=r"project/track\.csv, which no longer exists"):
        load_stored_spec(project)


def test_moved_project_uses_its_own_copy_without_a_warning(project, monkeypatch):
    moved_project = Path(shutil.move(project, project.with_name("moved")))
    monkeypatch.chdir(moved_project)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert get_track_radius(load_stored_spec(moved_project).task) == ORIGINAL_RADIUS


@pytest.mark.parametrize(("config_directory", "expected"), [(".", ORIGINAL_RADIUS), ("run", OTHER_RADIUS)])
def test_file_beside_a_config_takes_precedence_over_the_working_directory(config_directory, expected, project):
    config_path = project / config_directory / "a.toml"
    config_path.write_text('env = "racing"\nenv_args.track = ["track.csv"]\n')
    assert get_track_radius(build_run_spec(config_path, {}).task) == expected


def test_changed_source_file_gives_a_warning(tmp_path):
    source = tmp_path / "game.py"
    source.write_text("from probes import TwoOptimaBandit\n")
    overrides = {"env": f"{source}:TwoOptimaBandit"}
    (tmp_path / "config.toml").write_text(build_run_spec(overrides["env"], {}).config.as_toml())
    source.write_text("from probes import TwoOptimaBandit  # edited\n")
    with pytest.warns(UserWarning, match=r"game\.py has changed"):
        load_run_spec(RunDirectory(tmp_path), overrides)


def test_windows_separators_in_paths_become_slashes(tmp_path, monkeypatch):
    monkeypatch.setattr(file_references, "_SEPARATOR", "\\")
    monkeypatch.setattr(file_references, "is_existing_file", lambda path, kind: "tracks" in str(path))
    values = {"env": r"tracks\env.py:make", "env_args": {"track": r"tracks\a.csv", "pattern": r"\d"}}
    expected = {"env": "tracks/env.py:make", "env_args": {"track": "tracks/a.csv", "pattern": r"\d"}}
    assert file_references.resolve_file_references(values, Path("sweep.toml")) == expected


def test_relative_import_error_names_the_module_form(tmp_path):
    (tmp_path / "game").mkdir()
    (tmp_path / "game/env.py").write_text("from . import rules\n")
    with pytest.raises(InputError, match=r"name it as a module, such as game\.env:NAME"):
        build_run_spec(f"{tmp_path}/game/env.py:make", {})
