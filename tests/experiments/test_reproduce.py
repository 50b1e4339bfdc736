import math
import shutil
from pathlib import Path

import pytest
from probes import SMALL_PPO

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.experiments.experiment import Claim, Experiment, measure_each
from manyways.experiments.results import Result, render_results_page
from manyways.experiments.runner import EXPERIMENTS, resolve_configs

RESULTS_DIRECTORY = Path(__file__).parents[2] / "docs/results"
EXPERIMENTS_WITH_OPTIONAL_DEPENDENCIES = {"spread", "defaults-gymnasium"}
STORED_EXPERIMENTS = {path.stem for path in RESULTS_DIRECTORY.glob("*.json")}
CLAIMS = tuple(
    Claim("ADAP", f"x > {threshold}", lambda table, threshold=threshold: table["a"]["x"] > threshold)
    for threshold in (0, 1, 3)
)


def make_experiment(steps=1):
    runs = {"a": SMALL_PPO | {"env": "cartpole", "steps": steps, "quality": 0}}
    measure = measure_each(lambda family: {"x": family.summary["steps"]})
    return Experiment("Question?", "Protocol.", runs, measure, CLAIMS, follows_defaults=True)


def reproduce_small_experiment(steps, output_directory, results_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(EXPERIMENTS, "small", make_experiment(steps))
        results = manyways.reproduce(
            "small", out=output_directory, results=results_directory, seeds=[0], progress=False
        )
    return results["small"]


@pytest.fixture
def three_seed_markdown(tmp_path):
    rows = {seed: {"a": {"x": seed + 1.0, "y": 7.0 if seed else math.nan}} for seed in range(3)}
    origins = {seed: {"commit": "c", "machine": "m"} for seed in rows}
    Result("small", make_experiment(), {}, rows, origins).save(tmp_path)
    return Result.load(tmp_path, "small", make_experiment()).as_markdown()


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    """The results of an experiment that trains for 640 steps."""
    directory = tmp_path_factory.mktemp("results")
    reproduce_small_experiment(640, directory / "runs", directory)
    return directory


def test_cells_have_the_mean_and_interval_of_the_defined_values(three_seed_markdown):
    assert "| a | 2.00 ± 2.48 | 7 (2 of 3) |" in three_seed_markdown  # t = 4.303, and the standard error is 0.577


def test_verdicts_count_the_seeds_on_which_a_claim_holds(three_seed_markdown):
    assert "| x > 0 | holds (3 of 3) |" in three_seed_markdown
    assert "| x > 1 | mixed (2 of 3) |" in three_seed_markdown
    assert "| x > 3 | fails (0 of 3) |" in three_seed_markdown


def test_claim_without_results_is_not_measured():
    assert "| x > 1 | not measured |" in Result("small", make_experiment()).as_markdown()


def test_reproduce_writes_the_results_page(results_directory):
    assert "| a | 640 |" in (results_directory / "README.md").read_text()


def test_stored_result_is_reused_without_training(results_directory, tmp_path):
    result = reproduce_small_experiment(640, tmp_path / "runs", results_directory)
    assert result.rows == {0: {"a": {"x": 640}}}
    assert not (tmp_path / "runs").exists()


def test_stored_result_with_other_settings_raises(results_directory, tmp_path):
    with pytest.raises(manyways.InputError, match="measured with other settings"):
        reproduce_small_experiment(960, tmp_path, results_directory)


def test_reproduce_does_not_overwrite_another_readme(tmp_path):
    (tmp_path / "README.md").write_text("User content")
    with pytest.raises(manyways.InputError, match="would replace"):
        reproduce_small_experiment(640, tmp_path, tmp_path)


def test_result_stored_under_a_renamed_environment_loads_with_current_settings(tmp_path):
    name = "reward-scale"
    text = (RESULTS_DIRECTORY / f"{name}.json").read_text()
    assert "quality_threshold:ScaledRewardEnv" in text
    (tmp_path / f"{name}.json").write_text(text.replace("quality_threshold:ScaledRewardEnv", "knob:Scaled"))
    expected = Result.load(RESULTS_DIRECTORY, name, EXPERIMENTS[name]).settings
    assert Result.load(tmp_path, name, EXPERIMENTS[name]).settings == expected


def test_result_stored_under_a_renamed_label_loads_with_the_current_labels():
    assert "ADAP, default settings" in (RESULTS_DIRECTORY / "spread.json").read_text()
    result = Result.load(RESULTS_DIRECTORY, "spread", EXPERIMENTS["spread"])
    assert list(result.settings) == list(result.rows[0]) == list(EXPERIMENTS["spread"].runs)


def test_saving_a_result_does_not_overwrite_another_file(tmp_path):
    path = tmp_path / "small.json"
    path.write_text('{"user": "content"}')
    with pytest.raises(manyways.InputError, match="not a stored result"):
        Result("small", make_experiment()).save(tmp_path)
    assert path.read_text() == '{"user": "content"}'


def test_defaults_experiment_has_the_config_of_a_new_run():
    config = resolve_configs(EXPERIMENTS["defaults"], [0])["cartpole"][0]
    assert config.as_dict() == build_run_spec("cartpole", {"report": False}).config.as_dict()


def test_results_page_matches_the_stored_results():
    page = (RESULTS_DIRECTORY / "README.md").read_text(encoding="utf-8")
    assert page == render_results_page(RESULTS_DIRECTORY, EXPERIMENTS)


@pytest.mark.parametrize("name", sorted(STORED_EXPERIMENTS - EXPERIMENTS_WITH_OPTIONAL_DEPENDENCIES))
def test_stored_results_have_the_current_settings(name, tmp_path):
    shutil.copy(RESULTS_DIRECTORY / f"{name}.json", tmp_path)
    seeds = list(Result.load(RESULTS_DIRECTORY, name, EXPERIMENTS[name]).rows)
    assert list(manyways.reproduce(name, out=tmp_path, seeds=seeds)[name].rows) == seeds
