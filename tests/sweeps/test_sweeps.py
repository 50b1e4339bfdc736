import shutil
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import tomli_w
from filelock import FileLock

import manyways
from manyways import InputError
from manyways.storage.run_directory import RunDirectory
from manyways.sweeps.executor import SweepExecutor
from manyways.sweeps.grid import expand_grid
from manyways.sweeps.worker import is_parent_alive

GRID_DOCUMENT = tomllib.loads("""
env = "cartpole"
seeds = [3, 4]
grid.ppo.epochs = [1, 2]
variants.control = { method = "plain" }
variants.adap = { grid = { "adap.alpha" = [0.5] } }
""")


def test_groups_are_the_product_of_variants_and_grid():
    assert list(expand_grid(GRID_DOCUMENT)) == [
        "control_ppo.epochs=1",
        "control_ppo.epochs=2",
        "adap_ppo.epochs=1_adap.alpha=0.5",
        "adap_ppo.epochs=2_adap.alpha=0.5",
    ]


def test_run_settings_merge_base_variant_grid_point_and_seed():
    expected = {"env": "cartpole", "method": "plain", "ppo": {"epochs": 2}, "seed": 4, "clips": False}
    assert expand_grid(GRID_DOCUMENT)["control_ppo.epochs=2"][1] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('env = "cartpole"\ngrid.method = ["adap", "plane"]', "Did you mean 'plain'"),
        ('env = "cartpole"\ngrid.method = "adap"', "must be a list"),
        ('env = "cartpole"\nseeds = [1, 1]', "seeds must be unique"),
        ('env = "cartpole"\ngrid.method = ["adap", "adap"]', "Two groups"),
        ('env = "CartPole-v1"\ntogether = true', "together"),
        ('env = "cartpole"\nseed = 1', "The setting seed has no effect in a sweep"),
        ('env = "cartpole"\ngrid.seed = [1, 2]', "The setting grid.seed has no effect"),
        ('env = "cartpole"\nvariants.a.seed = 1', "variants.a.seed has no effect"),
        ('env = "cartpole"\nfeatures = [0]\ngrid.adap.alpha = [1, 2]', "adap.alpha has no effect: the method is"),
        ('env = "cartpole"\ngrid.offer = [1]\nvariants.a.offer = 2', "grid.offer replaces it"),
        (
            'env = "cartpole"\nvariants.a.adap.alpha = 1\nvariants.b = { method = "plain", adap.alpha = 2 }',
            "variants.b: The setting adap.alpha has no effect",
        ),
        ("seeds = [1]", "requires the key `env`"),
    ],
)
def test_invalid_sweep_file_raises_before_writing(text, message, tmp_path):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        manyways.sweep(tmp_path / "sweep.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


class RecordedJobs(Exception):
    """Carries the jobs that a sweep would train."""


@pytest.fixture
def list_pending_configs(monkeypatch, tmp_path):
    def raise_jobs(self, jobs):
        raise RecordedJobs(jobs)

    def list_configs(sweep_file):
        with pytest.raises(RecordedJobs) as error:
            manyways.sweep(sweep_file, out=tmp_path / "out")
        return [config for job in error.value.args[0] for config in job.values()]

    monkeypatch.setattr(SweepExecutor, "_open_backend", raise_jobs)
    return list_configs


def test_a_table_needs_to_take_effect_in_only_one_group(list_pending_configs, tmp_path):
    sweep_file = tmp_path / "sweep.toml"
    sweep_file.write_text('env = "cartpole"\nseeds = [0]\nadap.alpha = 2\ngrid.method = ["adap", "plain"]')
    assert [config.method for config in list_pending_configs(sweep_file)] == ["adap", "plain"]


def test_groups_that_differ_only_in_a_setting_without_effect_train_once(list_pending_configs, tmp_path):
    sweep_file = tmp_path / "sweep.toml"
    sweep_file.write_text('env = "cartpole"\nseeds = [0]\ngrid.method = ["adap", "plain"]\ngrid.adap.alpha = [1, 2]')
    with pytest.warns(UserWarning, match="method=plain_adap.alpha=2 is skipped"):
        assert [config.method for config in list_pending_configs(sweep_file)] == ["adap", "adap", "plain"]


def test_code_is_found_beside_the_sweep_file(list_pending_configs, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert list_pending_configs("examples/method/compare.toml")[0].method == "examples/method/compass.py:Compass"


def test_unfinished_run_of_an_earlier_release_keeps_its_defaults(list_pending_configs, tmp_path):
    stored_config = Path(__file__).parents[1] / "stored/format-1/cartpole-plain/config.toml"
    table = tomllib.loads(stored_config.read_text()) | {"seed": 0, "clips": False, "steps": 123}
    (tmp_path / "out/all/seed-0").mkdir(parents=True)
    (tmp_path / "out/all/seed-0/config.toml").write_text(tomli_w.dumps(table))
    (tmp_path / "sweep.toml").write_text('env = "cartpole"\nmethod = "plain"\nseeds = [0]')
    with pytest.warns(UserWarning, match="earlier release"):
        (config,) = list_pending_configs(tmp_path / "sweep.toml")
    assert config.steps == 123


def test_worker_detects_that_its_parent_released_the_lock(tmp_path):
    lock_path = str(tmp_path / "parent.lock")
    with FileLock(lock_path):
        assert is_parent_alive(lock_path)
    assert not is_parent_alive(lock_path)


@pytest.fixture(scope="module")
def finished_sweep(cartpole_run, tmp_path_factory):
    """The output directory of a sweep over seeds 0 and 1 of `cartpole_run`'s config. It contains sweep.toml."""
    directory = tmp_path_factory.mktemp("sweep")
    document = tomllib.loads((cartpole_run / "config.toml").read_text()) | {"seeds": [0, 1], "offer": 0}
    del document["seed"]
    (directory / "sweep.toml").write_text(tomli_w.dumps(document))
    manyways.sweep(directory / "sweep.toml", out=directory, progress=False)
    return directory


def load_first_weights(run):
    return jax.tree.leaves(manyways.load(run).policy)[0]


def test_sweep_run_matches_single_run_with_the_same_seed(finished_sweep, cartpole_run):
    expected_weights = load_first_weights(cartpole_run)
    np.testing.assert_array_equal(load_first_weights(finished_sweep / "all/seed-0"), expected_weights)
    assert not np.allclose(load_first_weights(finished_sweep / "all/seed-1"), expected_weights)


def test_repeated_sweep_trains_only_unfinished_runs(finished_sweep, tmp_path):
    directory = Path(shutil.copytree(finished_sweep, tmp_path / "sweep"))
    finished_file = directory / "all/seed-0/family.safetensors"
    original_mtime = finished_file.stat().st_mtime_ns
    interrupted_run = RunDirectory(directory / "all/seed-1")  # as after Ctrl-C during its report
    interrupted_run.mark_unfinished()
    interrupted_run.record.unlink()
    (group,) = manyways.sweep(directory / "sweep.toml", out=directory, progress=False)
    assert len(group.summaries) == 2
    assert interrupted_run.record.exists()
    assert finished_file.stat().st_mtime_ns == original_mtime


def test_sweep_rejects_existing_run_with_different_settings(finished_sweep, tmp_path):
    document = tomllib.loads((finished_sweep / "sweep.toml").read_text())
    (tmp_path / "sweep.toml").write_text(tomli_w.dumps(document | {"quality": 0.5}))
    with pytest.raises(InputError, match=r"different settings: its quality is 0\.9"):
        manyways.sweep(tmp_path / "sweep.toml", out=finished_sweep)
