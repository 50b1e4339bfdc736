import json
import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from probes import SMALL_PPO, SMALL_SAC, CounterEnv, TargetEnv

import manyways
from manyways.storage.run_directory import RunDirectory

CONSTANT_RATE_PPO = SMALL_PPO | {"ppo.anneal": False}


def have_equal_weights(one, other):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, one.policy, other.policy)))


@pytest.mark.parametrize("settings", [CONSTANT_RATE_PPO, SMALL_SAC | {"sac.replay": 100_000}], ids=["ppo", "sac"])
def test_an_extended_run_equals_an_uninterrupted_one(settings, tmp_path):
    arguments = {"method": "duplex", "context": {"shift": (-1, 1)}, "settings": settings, "progress": False}
    uninterrupted = manyways.train(TargetEnv(), steps=1280, **arguments)
    half = manyways.train(TargetEnv(), steps=640, out=tmp_path, **arguments)
    with pytest.raises(manyways.InputError, match=r"manyways train --resume \S+ --env probes:TargetEnv"):
        manyways.resume(tmp_path)
    assert have_equal_weights(manyways.resume(tmp_path, steps=1280, env=TargetEnv(), progress=False), uninterrupted)
    assert not have_equal_weights(half, uninterrupted)


def stop_after_next_checkpoint(arguments, run_directory, stop_signal):
    """Run `manyways train` in a process, and send it `stop_signal` once it has saved. Return its stderr."""

    def get_checkpoint_mtime():
        return run_directory.checkpoint.exists() and run_directory.checkpoint.stat().st_mtime_ns

    earlier_mtime = get_checkpoint_mtime()
    command = [sys.executable, "-m", "manyways", "train", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while get_checkpoint_mtime() == earlier_mtime and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(manyways.InputError, match="Another process"):
            manyways.resume(run_directory.path)
        process.send_signal(stop_signal)
        process.send_signal(signal.SIGCONT)
        return process.stderr.read()


def test_a_run_that_each_signal_stopped_in_turn_resumes_to_the_same_family(cartpole_run, tmp_path):
    run_directory = RunDirectory(tmp_path / "run")
    arguments = [cartpole_run / "config.toml", "--out", run_directory.path]
    arguments += ["--set", "checkpoint_seconds=0", "--set", "report=false"]
    for stop_signal in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        stderr = stop_after_next_checkpoint(arguments, run_directory, stop_signal)
        assert ("manyways train --resume" in stderr) == (stop_signal != signal.SIGKILL)
        assert not run_directory.is_finished
        arguments = ["--resume", run_directory.path]
    resumed = manyways.resume(run_directory.path, settings={"offer": 0, "checkpoint_seconds": 60}, progress=False)
    assert have_equal_weights(resumed, manyways.load(cartpole_run))
    steps = [json.loads(line)["steps"] for line in run_directory.metrics.read_text().splitlines()]
    assert steps == sorted(set(steps))


def test_a_run_on_a_python_env_resumes_and_keeps_named_members(tmp_path):
    family = manyways.train(CounterEnv, steps=320, quality=0, out=tmp_path, settings=CONSTANT_RATE_PPO, progress=False)
    family.add("mine", [1, 0, 0])
    family.save()
    resumed = manyways.resume(tmp_path, steps=960, env=CounterEnv, progress=False)
    assert (resumed.summary["steps"], list(resumed.members)) == (960, ["mine"])


def test_a_full_disk_leaves_the_last_checkpoint_intact(cartpole_run_copy, monkeypatch):
    before = {file.name: file.read_bytes() for file in cartpole_run_copy.glob("*.safetensors")}

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    def fill_disk(row):
        monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match="No space"):
        manyways.resume(cartpole_run_copy, steps=220_000, progress=fill_disk)
    assert {file.name: file.read_bytes() for file in cartpole_run_copy.glob("*.safetensors*")} == before


def test_a_run_that_fails_in_its_first_iteration_leaves_its_directory_free(tmp_path):
    with pytest.raises(manyways.InputError, match="simulated step failure"):
        manyways.train(CounterEnv, env_args={"failure": "raises"}, quality=0, out=tmp_path, settings=CONSTANT_RATE_PPO)
    assert not RunDirectory(tmp_path).contains_run
