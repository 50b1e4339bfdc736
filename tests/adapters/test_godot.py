"""The protocol, against a scripted game in a subprocess."""

import json
import re
import shlex
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from manyways import InputError
from manyways.adapters.godot import connection
from manyways.adapters.godot.messages import parse_env_info
from manyways.adapters.godot.settings import GodotSettings
from manyways.builders.task import build_task
from manyways.builders.user_code import UserCallables
from manyways.config.schema import Config

ACTION_SPACE = {"move": {"action_type": "continuous", "size": 2}, "fire": {"action_type": "discrete", "size": 3}}
OBSERVATION_SPACE = {"obs": {"space": "box", "size": [1]}}
ENV_INFO = {
    "type": "env_info",
    "n_agents": 2,
    "observation_space": [OBSERVATION_SPACE] * 2,
    "action_space": [ACTION_SPACE] * 2,
}
ACTION = {"move": np.float32([[[0.5, -1]], [[0.1, 0]]]), "fire": np.array([[2], [0]])}
ACTIVE = np.ones((2, 1), bool)
SEEDS = np.zeros(2, np.uint32)
PROBE_STEP_COUNT = 5


def make_step(first=0, second=0, **fields):
    obs = [{"obs": [first]}, {"obs": [second]}]
    return {"type": "step", "obs": obs, "reward": [0, 0], "done": [False, False]} | fields


def make_reset(first=0, second=0):
    return {"type": "reset", "obs": make_step(first, second)["obs"]}


def make_probe(env_info=ENV_INFO, **fields):
    return [env_info, make_reset() | fields, *[make_step(**fields)] * PROBE_STEP_COUNT]


def make_raw_frame(payload, length=None):
    return ["raw", ((length or len(payload)).to_bytes(4, "little") + payload).hex()]


def write_executable(directory, commands):
    path = directory / "game.sh"
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o700)
    return str(path)


def open_game(env_args, **settings):
    config = Config.parse({"env": "godot", "env_args": env_args} | settings)
    return build_task(config, UserCallables(executable=env_args.get("executable"))).env_factory.open(1)


def wait_for_game_exit(directory):
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int((directory / "pid").read_text()))
        while process.status() != psutil.STATUS_ZOMBIE:  # a container may have no init that reaps orphans
            assert time.monotonic() < deadline, "the game is still running"
            time.sleep(0.01)


@pytest.fixture
def start_game(tmp_path, monkeypatch):
    """The game is the child of a wrapper script. Every test checks that it has ended afterwards."""
    monkeypatch.setattr(connection, "_EXIT_TIMEOUT_SECONDS", 0.5)

    def start_scripted_game(script, **settings):
        (tmp_path / "script.json").write_text(json.dumps(script))
        command = [sys.executable, "-S", str(Path(__file__).with_name("scripted_godot_game.py")), str(tmp_path)]
        return open_game({"executable": write_executable(tmp_path, f'{shlex.join(command)} "$@"; exit $?')}, **settings)

    with connection.close_games_on_exit():
        yield start_scripted_game
    wait_for_game_exit(tmp_path)


def read_requests(directory):
    return list(map(json.loads, (directory / "requests.jsonl").read_text().splitlines()))


def test_requests_follow_the_protocol(start_game, tmp_path):
    with connection.close_games_on_exit():
        envs = start_game([*make_probe(), make_step()])
        envs.step(ACTION, ACTIVE)
    requests = read_requests(tmp_path)
    handshake = {"type": "handshake", "major_version": "0", "minor_version": "7"}
    assert requests[:3] == [handshake, {"type": "env_info"}, {"type": "reset"}]
    actions = [{"move": [0.5, -1], "fire": 2}, {"move": [0.1, 0], "fire": 0}]
    assert requests[-2:] == [{"type": "action", "action": actions}, {"type": "close"}]


def test_spaces_keep_the_key_order_of_the_game():
    observation_space = {
        "z": {"space": "discrete", "size": 4},
        "camera_2d": {"space": "box", "size": [3, 2, 2]},
        "obs": {"space": "box", "size": [2], "low": 0, "high": 5},
    }
    game = parse_env_info(ENV_INFO | {"observation_space": observation_space})  # one dict, as older plugins send
    assert list(game.observation_space.items()) == [
        ("z", spaces.Discrete(4)),
        ("camera_2d", spaces.Box(0, 255, (3, 2, 2), np.uint8)),
        ("obs", spaces.Box(0, 5, (2,))),
    ]
    assert list(game.action_space.items()) == [("move", spaces.Box(-1, 1, (2,))), ("fire", spaces.Discrete(3))]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_agents": 0}, "n_agents = 0"),
        ({"action_space": {"a": {"action_type": "binary", "size": 1}}}, "action_space.0.a.action_type = 'binary'"),
        ({"observation_space": {"obs": {"space": "box", "size": [10**5, 10**5]}}}, "exceeds the limit"),
        ({"action_space": [ACTION_SPACE, {"fire": ACTION_SPACE["fire"]}]}, "Agents 0 and 1 differ"),
    ],
)
def test_invalid_env_info_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        parse_env_info(ENV_INFO | fields)


def test_observation_beside_done_starts_the_next_episode(start_game):
    envs = start_game([*make_probe(), make_step(1, 2), make_step(7, 3, done=[True, False], reward=[5, 0.5])])
    envs.step(ACTION, ACTIVE)
    view, outcome = envs.step(ACTION, ACTIVE)
    assert view.obs.ravel().tolist() == [1, 3]
    assert outcome.reward.ravel().tolist() == [5, 0.5]
    assert outcome.terminated.ravel().tolist() == [True, False]
    assert envs.reset(np.array([0]), SEEDS[:1], {}).obs.ravel().tolist() == [7]


def test_info_gives_truncation_final_observation_and_success(start_game):
    infos = [{"TimeLimit.truncated": True, "terminal_observation": {"obs": [9]}}, {"is_success": True}]
    view, outcome = start_game([*make_probe(), make_step(done=[True, True], info=infos)]).step(ACTION, ACTIVE)
    assert view.obs.ravel().tolist() == [9, 0]
    assert outcome.truncated.ravel().tolist() == [True, False]
    assert outcome.terminated.ravel().tolist() == [False, True]
    np.testing.assert_array_equal(outcome.success.ravel(), [np.nan, 1])


def test_features_are_read_from_info(start_game):
    complete = make_step(info=[{"hits": 1, "speed": 2.5}, {"hits": True, "speed": -1}])
    sparse = make_step(info=[{"speed": 3}, {"hits": 2, "speed": 4}])
    envs = start_game([*make_probe(info=[{"speed": 0}] * 2), complete, sparse], features=["speed", "total(hits)"])
    assert envs.step(ACTION, ACTIVE).outcome.features[:, 0].tolist() == [[2.5, 1], [-1, 1]]
    assert envs.step(ACTION, ACTIVE).outcome.features[:, 0].tolist() == [[3, 0], [4, 2]]


def test_images_are_decoded_from_hexadecimal(start_game):
    env_info = ENV_INFO | {"observation_space": {"camera_2d": {"space": "box", "size": [1, 1, 2]}}}
    obs = [{"camera_2d": "00ff"}, {"camera_2d": "1001"}]
    envs = start_game([*make_probe(env_info, obs=obs), {"type": "reset", "obs": obs}])
    envs.seed_all(SEEDS)
    assert envs.reset(np.arange(2), SEEDS, {}).obs[:, 0].tolist() == [[0, 255], [16, 1]]


def test_first_legal_action_follows_the_action_mask(start_game, tmp_path):
    envs = start_game(make_probe(info=[{"action_mask": [0, 1, 1]}, {"action_mask": [0, 0, 1]}]))
    assert envs.spec.masked
    assert [action["fire"] for action in read_requests(tmp_path)[-1]["action"]] == [1, 2]


def test_done_that_a_reset_causes_does_not_end_an_episode(start_game):
    stale_step = make_step(4, 4, done=[True, True])
    probe = [ENV_INFO, make_reset(), stale_step, *[make_step()] * (PROBE_STEP_COUNT - 1)]
    envs = start_game([*probe, make_reset(), stale_step, make_step()])
    envs.seed_all(SEEDS)
    assert not envs.step(ACTION, ACTIVE).outcome.terminated.any()


def test_truncating_every_agent_resets_the_game(start_game):
    envs = start_game([*make_probe(), make_reset(5, 6)])
    assert envs.reset(np.arange(2), SEEDS, {}).obs.ravel().tolist() == [5, 6]


def test_truncating_one_agent_warns_that_it_continues(start_game):
    envs = start_game(make_probe())
    with pytest.warns(UserWarning, match="cannot reset one agent"):
        envs.reset(np.array([1]), SEEDS[:1], {})


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (["close"], "exited with code 0 before it answered 'action'"),
        (["crash"], "exited with code 3 before it answered 'action'. Its last output:\n  SCRIPT ERROR: Invalid index"),
        (make_raw_frame(b"", 2**32 - 1), "4,294,967,295 bytes, which exceeds the environment argument max_frame_bytes"),
        (make_raw_frame(b'{"obs": [nan]}'), "Godot writes NaN"),
        (make_raw_frame(b"\xff\xfe"), "not valid JSON"),
        (make_raw_frame(b"[" * 10_000), "not valid JSON"),
        (make_raw_frame(b"[1]"), "sent '[1]'; expected type 'step'"),
        (make_step(reward=[1]), "reward = [1]; expected one entry for each of its 2 agents"),
        (make_step(reward=[1, None]), "reward = None; expected one number"),
        (make_step(obs=[[1], [2]]), "obs[0] = [1]; expected a dictionary"),
        (
            make_step(obs=[{"obs": [1, 2]}, {"obs": [1]}]),
            "observation['obs'] is [1, 2]; expected numbers of shape (1,)",
        ),
    ],
)
def test_failed_step_names_its_cause(start_game, reply, message):
    envs = start_game([*make_probe(), reply])
    with pytest.raises(InputError, match=re.escape(message)):
        envs.step(ACTION, ACTIVE)


@pytest.mark.parametrize("reply", [["hang"], make_raw_frame(b"{", 100)])
def test_missing_or_incomplete_reply_times_out(start_game, reply):
    with pytest.raises(InputError, match=r"did not answer 'env_info' within worker_timeout_seconds=0.3"):
        start_game([reply], worker_timeout_seconds=0.3)


def test_game_that_never_connects_is_stopped(tmp_path):
    executable = write_executable(tmp_path, f"echo $$ > {shlex.quote(str(tmp_path / 'pid'))}; exec sleep 600")
    with pytest.raises(InputError, match=r"did not connect to 127.0.0.1:.* within connect_timeout_seconds=0.5"):
        open_game({"executable": executable, "connect_timeout_seconds": 0.5})
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_game_that_exits_before_connecting_shows_its_output(tmp_path):
    with pytest.raises(InputError, match=r"exited with code 1 before it connected.*\n  No main scene"):
        open_game({"executable": write_executable(tmp_path, "echo No main scene; exit 1")})


def test_missing_executable_is_named(tmp_path):
    with pytest.raises(InputError, match="absent is neither a file nor a command"):
        open_game({"executable": str(tmp_path / "absent")})


def test_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match=f"Cannot listen on 127.0.0.1:{port}"):
            open_game({"port": port})


@pytest.mark.parametrize(
    ("env_args", "settings", "message"),
    [
        ({"speedup": 8}, {}, "speedup has no effect without `executable`"),
        ({}, {"context": {"gravity": 1}}, "neither context nor randomize"),
        ({}, {"agents": "a*"}, "does not support agents"),
        ({}, {"workers": 4}, "workers=4 has no effect"),
    ],
)
def test_unsupported_setting_is_rejected(env_args, settings, message):
    with pytest.raises(InputError, match=message):
        open_game({"port": 0, "connect_timeout_seconds": 0.1} | env_args, **settings)


def test_only_a_headless_game_has_a_fixed_frame_rate_by_default():
    common_flags = ["--port=5", "--env_seed=6"]
    headless_flags = ["--action_repeat=2", "--headless", "--disable-render-loop", "--fixed-fps", "60"]
    assert GodotSettings(executable="game", action_repeat=2).list_launch_flags(5, 6) == common_flags + headless_flags
    assert GodotSettings(executable="game", show_window=True).list_launch_flags(5, 6) == common_flags
