"""Training on the example game, in headless Godot."""

import json
import logging
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import onnxruntime
import psutil
import pytest

import manyways
from manyways.adapters.godot import connection

EXECUTABLE = str(Path(__file__).parents[2] / "examples" / "godot" / "run.sh")
ITERATION_STEPS = 32 * 16
SETTINGS = {
    "network.width": 8,
    "ppo.rollout": 16,
    "ppo.epochs": 1,
    "ppo.minibatches": 1,
    "checkpoint_seconds": 0,
    "offer": 0,
    "report": False,
}


def list_game_processes():
    return [child for child in psutil.Process().children(recursive=True) if "godot" in child.name()]


@pytest.fixture(scope="module")
def crashed_run(tmp_path_factory):
    """The directory and the error of a run whose game was killed during training."""
    if not shutil.which("godot3-server"):
        (pytest.fail if os.environ.get("MANYWAYS_CI") else pytest.skip)("requires godot3-server")
    path = tmp_path_factory.mktemp("runs") / "ferry"

    def kill_game(update):
        for process in list_game_processes():
            process.kill()

    with pytest.raises(manyways.InputError) as caught:
        manyways.train(
            "godot",
            env_args={"executable": EXECUTABLE},
            method="plain",
            out=path,
            settings=SETTINGS,
            progress=False,
            callback=kill_game,
        )
    return path, caught.value


def test_crash_is_named_with_the_command_that_resumes(crashed_run):
    _, error = crashed_run
    assert "The game was terminated by signal 9" in str(error)
    assert error.__notes__[-1].endswith(f"--env-arg {shlex.quote(f'executable={EXECUTABLE}')}")


def test_stored_run_does_not_start_its_executable(crashed_run):
    path, _ = crashed_run
    with pytest.raises(manyways.InputError, match=r"never starts by itself. If you trust it, add: --env-arg"):
        manyways.evaluate(path)


def test_crashed_run_resumes_and_stops_its_game(crashed_run, tmp_path):
    path = shutil.copytree(crashed_run[0], tmp_path / "run")
    steps = manyways.load(path).summary["steps"] + ITERATION_STEPS
    family = manyways.resume(path, steps=steps, env_args={"executable": EXECUTABLE}, progress=False)
    assert family.summary["steps"] == steps
    assert not list_game_processes()


def test_game_from_the_editor_connects_once_and_is_asked_to_quit(crashed_run, monkeypatch):
    games = []

    def start_game(record: logging.LogRecord):
        _, port = record.args
        games.append(subprocess.Popen([EXECUTABLE, f"--port={port}", "--fixed-fps", "60"]))

    monkeypatch.setattr(logging.getLogger(connection.__name__), "filters", [start_game])
    evaluation = manyways.evaluate(crashed_run[0], episodes=4, latents=2, env_args={"executable": "", "port": 0})
    assert evaluation.episodes == 4
    assert [game.wait(10) for game in games] == [0]


def test_export_has_the_keys_of_the_game(crashed_run, tmp_path):
    session = onnxruntime.InferenceSession(manyways.export(crashed_run[0], tmp_path / "bot.onnx", format="godot"))
    action_space = json.loads((tmp_path / "bot.json").read_text())["godot"]["action_space"]
    assert [(entry["key"], entry["size"]) for entry in action_space] == [("sail", 2), ("steer", 2)]
    assert {entry.name: entry.shape[-1] for entry in session.get_inputs()}["obs"] == 5
