import shutil
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import tomli_w
from local_cluster import kill_worker_after_checkpoint, start_local_cluster
from probes import SMALL_PPO

import manyways
from manyways.config.schema import Config
from manyways.core.config_base import unflatten_keys
from manyways.sweeps.file_transfer import read_user_files

SWEEP = unflatten_keys(SMALL_PPO) | {"env": "cartpole", "method": "code/compass.py:Compass", "members": 2, "quality": 0}

pytestmark = pytest.mark.usefixtures("project_directory")


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "examples/method", tmp_path / "project/code")
    monkeypatch.chdir(tmp_path / "project")


def test_run_resumes_after_worker_loss_and_matches_local_weights(cartpole_run):
    # The environment is the built-in, from a file that must be uploaded.
    Path("code/pole.py").write_text("from manyways.envs.cartpole.env import CartPole\n")
    document = tomllib.loads((cartpole_run / "config.toml").read_text())
    document |= {"env": "code/pole.py:CartPole", "seeds": [0], "checkpoint_seconds": 0.2, "offer": 0, "report": False}
    Path("sweep.toml").write_text(tomli_w.dumps(document))
    with start_local_cluster(num_cpus=1) as address, kill_worker_after_checkpoint(Path("out")) as killed_pids:
        (group,) = manyways.sweep("sweep.toml", out="out", ray=address, progress=False)
    assert killed_pids
    assert not group.failures
    jax.tree.map(np.testing.assert_array_equal, *(manyways.load(run).policy for run in (group.runs[0], cartpole_run)))


def test_upload_contains_referenced_code_argument_files_and_pattern_matches():
    for name in ("code/helper.py", "track.json", "robot.xml", "unrelated.txt"):
        Path(name).write_text("")
    config = Config.parse(SWEEP | {"env_args": {"tracks": ["track.json"]}})
    assert set(read_user_files([config], ["*.xml"])) == {"code/compass.py", "code/helper.py", "track.json", "robot.xml"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"files": ["*.xml"]}, "matches no file"),
        ({"method": "../project/code/compass.py:Compass"}, "relative paths under the working directory"),
    ],
)
def test_invalid_upload_raises_before_connecting(overrides, message, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("ray.init was called"))
    Path("sweep.toml").write_text(tomli_w.dumps(SWEEP | overrides))
    with pytest.raises(manyways.InputError, match=message):
        manyways.sweep("sweep.toml", ray="mock-address")


def test_ray_client_address_is_rejected_with_the_supported_forms(monkeypatch):
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("ray.init was called"))
    Path("sweep.toml").write_text(tomli_w.dumps(SWEEP))
    with pytest.raises(manyways.InputError, match="--ray auto or --ray HOST:6379"):
        manyways.sweep("sweep.toml", ray="ray://mock-address")
