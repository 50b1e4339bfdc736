import os
import pickle
import signal
import socket
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from local_cluster import start_local_cluster
from probes import CounterEnv

import manyways
from manyways import InputError
from manyways.adapters.random_episodes import iterate_random_steps
from manyways.adapters.remote_env_server import RemoteEnvServer, RemoteEnvSource, accept_authenticated_connection
from manyways.builders.run_spec import build_run_spec
from manyways.sweeps.ray_env_workers import use_ray_env_workers

ENV_SOURCE = """
import os
import gymnasium

class ProcessReportingEnv(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, *, seed=None, options=None):
        if seed == 13:
            raise RuntimeError("simulated reset failure")
        return self.env.reset(seed=seed)

    def step(self, action):
        return *self.env.step(action)[:4], {"pid": os.getpid()}
"""
NUM_ENVS = 4
ALL_ACTIVE = np.ones((NUM_ENVS, 1), bool)
ACTION = np.zeros((NUM_ENVS, 1), int)


@pytest.fixture(scope="module")
def ray_factory(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "reporting_env.py"
    path.write_text(ENV_SOURCE)
    run_spec = build_run_spec(f"{path}:ProcessReportingEnv", {"workers": 2, "features": ["pid"]})
    with start_local_cluster(num_cpus=1) as address, use_ray_env_workers(run_spec, address) as ray_run_spec:
        yield ray_run_spec.task.env_factory


def test_ray_workers_match_one_process_and_replace_a_lost_worker(ray_factory):
    """One test, because parallel test processes would each start a cluster."""
    with closing(ray_factory.open(NUM_ENVS)) as envs, closing(ray_factory.open_in_process(NUM_ENVS)) as local_envs:
        episodes = [list(islice(iterate_random_steps(source, 0, {}), 40)) for source in (envs, local_envs)]
        assert episodes[0] == episodes[1]

        for source in (envs, local_envs):
            source.reset(np.arange(NUM_ENVS), np.arange(NUM_ENVS), {})
        last_step = envs.step(ACTION, ALL_ACTIVE)
        np.testing.assert_array_equal(last_step.view.obs, local_envs.step(ACTION, ALL_ACTIVE).view.obs)
        pids = last_step.outcome.features.ravel().astype(int).tolist()
        assert len({*pids, os.getpid()}) == 3

        os.kill(pids[-1], signal.SIGKILL)
        with pytest.warns(UserWarning, match="was lost. It is replaced"):
            view, outcome = envs.step(ACTION, ALL_ACTIVE)
        assert outcome.truncated.ravel().tolist() == [False, False, True, True]
        np.testing.assert_array_equal(view.obs[2:], last_step.view.obs[2:])
        envs.reset(np.array([2, 3]), np.array([2, 3]), {})
        np.testing.assert_array_equal(envs.step(ACTION, ALL_ACTIVE).view.obs[2:], last_step.view.obs[2:])

        with pytest.raises(InputError, match="failed in reset: RuntimeError: simulated reset failure"):
            envs.reset(np.array([0]), np.array([13]), {})


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (CounterEnv, {"ray": "ray://127.0.0.1:10001"}, "--ray auto or --ray HOST:6379"),
        ("cartpole", {"ray": "auto"}, "ray has no effect: cartpole runs in the training process"),
        (CounterEnv, {"ray": "auto", "settings": {"ppo.envs": 1}}, "ray has no effect: ppo.envs is 1"),
    ],
)
def test_unusable_ray_argument_is_rejected_before_connecting(env, arguments, message):
    with pytest.raises(InputError, match=message):
        manyways.train(env, progress=False, **arguments)


@pytest.mark.parametrize(("uploaded_content", "is_shared"), [(b"LEVEL = 1", True), (b"LEVEL = 2", False)])
def test_node_uses_the_uploaded_files_unless_it_shares_them(uploaded_content, is_shared, tmp_path, monkeypatch):
    (tmp_path / "level.py").write_bytes(b"LEVEL = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = RemoteEnvSource("env", pickle.dumps(None), str(tmp_path), {"level.py": uploaded_content}, ["."])
    with closing(RemoteEnvServer(source)):
        assert (Path.cwd() == tmp_path) == is_shared
        assert Path(sys.path[-1], "level.py").read_bytes() == uploaded_content


def test_worker_accepts_only_the_connection_with_its_token():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for message in (b"", b"wrong and longer", b"token1"):
            with socket.create_connection(listener.getsockname()) as client:
                client.sendall(message)
        with accept_authenticated_connection(listener, b"token") as connection:
            assert connection.recv(16) == b"1"
