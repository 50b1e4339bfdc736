import os
import threading
import time
from contextlib import closing, suppress

import jax
import numpy as np
import psutil
import pytest
from probes import CounterEnv, collect_rollouts

import manyways
from manyways import InputError
from manyways.adapters.subprocess_vector_env import SubprocessVectorEnv
from manyways.builders.run_spec import build_run_spec
from manyways.evaluation.evaluator import Evaluator

ENV_SOURCE = """
import os, subprocess, sys, time
import gymnasium

class SlowEnv(gymnasium.Wrapper):
    def __init__(self, seconds=0.0, failure=""):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.seconds = seconds
        self.failure = failure

    def step(self, action):
        print("output that must not reach the worker's replies")
        time.sleep(self.seconds)
        in_worker = os.getpid() != int(os.environ["PARENT_PID"])
        if in_worker and self.failure == "exit":
            os._exit(3)
        if in_worker and self.failure == "exception":
            raise RuntimeError("simulated step failure")
        if in_worker and self.failure == "hang":
            time.sleep(60)
        if in_worker and self.failure == "simulator":
            stopped, self.simulator = (subprocess.Popen(["sleep", "60"]) for _ in range(2))
            stopped.terminate()
            assert stopped.wait(5) < 0
        *result, _ = self.env.step(action)
        return *result, {"in_worker": in_worker, "has_jax": "jax" in sys.modules}
"""
MIN_STEP_SECONDS = "manyways.adapters.subprocess_vector_env._MIN_STEP_SECONDS"


@pytest.fixture
def make_task(tmp_path, monkeypatch):
    (tmp_path / "slow_env.py").write_text(ENV_SOURCE)
    monkeypatch.setenv("PARENT_PID", str(os.getpid()))
    monkeypatch.setattr("manyways.builders.env_factory.get_usable_cores", lambda: [0, 1])
    return lambda **overrides: build_run_spec(f"{tmp_path}/slow_env.py:SlowEnv", overrides).task


def make_unpicklable_constructor():
    lock = threading.Lock()
    return lambda: lock and CounterEnv()


def test_workers_match_one_process_without_importing_jax(make_task):
    serial, parallel = (
        collect_rollouts(make_task(workers=workers, features=["in_worker", "has_jax"]), num_rollouts=6)
        for workers in (1, 3)
    )
    assert serial.terminated[:, [0, 2]].any(0).all()
    jax.tree.map(np.testing.assert_array_equal, serial._replace(features=None), parallel._replace(features=None))
    assert parallel.features[0].tolist() == [[0, 1], [1, 0], [1, 0]]


def test_slow_environment_gets_workers_that_exit_on_close(make_task):
    with closing(make_task(env_args={"seconds": 0.002}).env_factory.open(4)) as envs:
        assert isinstance(envs, SubprocessVectorEnv)
    assert [worker.process.returncode for worker in envs.workers] == [0]


def test_fast_environment_stays_in_process(make_task, monkeypatch):
    monkeypatch.setattr(MIN_STEP_SECONDS, 1)
    assert not isinstance(make_task().env_factory.open(500), SubprocessVectorEnv)


@pytest.mark.usefixtures("make_task")
def test_unpicklable_environment_stays_in_process(monkeypatch):
    monkeypatch.setattr(MIN_STEP_SECONDS, 0)
    env_factory = build_run_spec(make_unpicklable_constructor(), {}).task.env_factory
    assert not isinstance(env_factory.open(500), SubprocessVectorEnv)


def test_unpicklable_environment_is_rejected_when_workers_are_requested():
    env_factory = build_run_spec(make_unpicklable_constructor(), {"workers": 2}).task.env_factory
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        env_factory.open(4)


@pytest.mark.parametrize(
    ("failure", "message"), [("exit", "died with status 3"), ("exception", "step: .*simulated step failure")]
)
def test_worker_failure_is_reported_and_leaves_no_process(failure, message, make_task):
    with closing(make_task(workers=3, env_args={"failure": failure}).env_factory.open(3)) as envs:
        view = envs.reset(np.arange(3), np.arange(3), {})
        with pytest.raises(InputError, match=message):
            envs.step(np.zeros((3, 1), int), view.alive)
    assert all(worker.process.returncode is not None for worker in envs.workers)


def test_worker_that_does_not_reply_is_killed(make_task):
    with closing(make_task(workers=2, env_args={"failure": "hang"}).env_factory.open(2)) as envs:
        view = envs.reset(np.arange(2), np.arange(2), {})
        envs.workers[0].timeout_seconds = 0.25
        with pytest.raises(InputError, match=r"did not reply within worker_timeout_seconds=0\.25"):
            envs.step(np.zeros((2, 1), int), view.alive)


def test_process_started_in_a_worker_accepts_sigterm_and_ends_on_close(make_task):
    with closing(make_task(workers=2, env_args={"failure": "simulator"}).env_factory.open(2)) as envs:
        view = envs.reset(np.arange(2), np.arange(2), {})
        envs.step(np.zeros((2, 1), int), view.alive)
        (simulator,) = psutil.Process(envs.workers[0].process.pid).children()
    with suppress(psutil.NoSuchProcess):
        for _ in range(100):  # the signal is asynchronous, and the init process may not reap the child
            if simulator.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.05)
        assert simulator.status() == psutil.STATUS_ZOMBIE


def test_evaluation_on_workers_matches_one_process_when_shards_end_at_different_steps(cartpole_run):
    def evaluate_random_policy(workers):
        task = build_run_spec("CartPole-v1", {"workers": workers}).task
        with Evaluator(task, manyways.load(cartpole_run).policy, max_num_envs=4) as evaluator:
            return evaluator.evaluate_random_policy(5, (0,)).returns

    serial_returns = evaluate_random_policy(workers=1)
    assert serial_returns[:2].max() != serial_returns[2:4].max()
    np.testing.assert_array_equal(evaluate_random_policy(workers=2), serial_returns)
