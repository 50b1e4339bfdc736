import json
import struct
import time

import numpy as np
import pytest
import turn_based_games
from cursor_game import EPISODE_LENGTH
from hypothesis import given
from hypothesis import strategies as st
from viewer_sessions import MARKUP_NAME, compute_greedy_features, make_family, open_session, send_command

from manyways import Ball, Finite, InputError, Sphere
from manyways.policy.skill import SKILL_LEVELS, SkillCalibration
from manyways.storage.run_directory import RunDirectory
from manyways.viewer.page_data import describe_session, encode_frame
from manyways.viewer.rendering import interpolate_states
from manyways.viewer.run_follower import wait_for_first_checkpoint
from manyways.viewer.style import set_latent_axes


@pytest.fixture
def session():
    with open_session(*make_family()) as session:
        send_command(session, "set_playback", is_deterministic=True)
        yield session


def read_frame(session):
    frame = encode_frame(session)
    (header_length,) = struct.unpack_from(">I", frame)
    return json.loads(frame[4 : 4 + header_length])


def take_steps(session, step_count):
    for _ in range(step_count):
        send_command(session, "step_once")
    return read_frame(session)


def get_env(session, panel_index):
    return session.panels[panel_index].envs.envs[0]


def test_panels_show_different_members_from_one_initial_state(session):
    np.testing.assert_array_equal(get_env(session, 0).position, get_env(session, 1).position)
    for panel, name in zip(take_steps(session, 2), ["m1", MARKUP_NAME], strict=True):
        expected_side, _ = compute_greedy_features(session.shared.family, name)
        assert panel["features"]["side"]["current"] == pytest.approx(expected_side, abs=1e-4)
        assert panel["return"]["current"] == 2


def test_episode_whose_style_changed_is_left_out_of_the_means(session):
    take_steps(session, 1)
    send_command(session, "set_target", panel_id=0, name="side", value=15.0)
    changed, unchanged = take_steps(session, EPISODE_LENGTH - 1)
    assert (changed["episode_count"], changed["return"]["mean"]) == (0, None)
    assert (unchanged["episode_count"], unchanged["return"]["mean"]) == (1, EPISODE_LENGTH)


def test_total_accumulates_and_final_feature_appears_at_the_end():
    family, task = make_family(features=["total(side)", "final(lift)"])
    side, lift = compute_greedy_features(family, "m1")
    with open_session(family, task) as session:
        send_command(session, "set_playback", is_deterministic=True)
        features = take_steps(session, 3)[0]["features"]
        assert features["total(side)"]["current"] == pytest.approx(3 * side, abs=1e-4)
        assert features["final(lift)"]["current"] is None
        features = take_steps(session, EPISODE_LENGTH - 3)[0]["features"]
        assert features["final(lift)"]["mean"] == pytest.approx(lift, abs=1e-5)


def test_fixed_context_reaches_every_panel(session):
    send_command(session, "set_context", name="wind", value=1.5)
    assert [get_env(session, index).wind for index in range(2)] == [1.5, 1.5]


def test_skill_changes_the_actions_of_one_panel(session):
    family = session.shared.family
    ones = np.ones(1)
    family.skill_calibration = SkillCalibration(np.zeros((1, 2)), 1 - SKILL_LEVELS[None], ones, ones, ones, 1)
    send_command(session, "set_member", panel_id=1, name="m1")
    send_command(session, "set_skill", panel_id=1, skill=0.0)
    full_side, limited_side = (panel["features"]["side"]["current"] for panel in take_steps(session, 1))
    assert full_side == pytest.approx(compute_greedy_features(family, "m1")[0], abs=1e-5)
    assert limited_side != pytest.approx(full_side, abs=0.01)


@pytest.mark.parametrize(
    ("command_type", "fields", "message"),
    [
        ("set_target", {"panel_id": 0, "name": "side", "value": 16.0}, "outside the range 5 to 15"),
        ("set_member", {"panel_id": 0, "name": "m9"}, "Unknown member"),
        ("set_skill", {"panel_id": 0, "skill": 0.5}, "calibrate"),
        ("set_latent_axes", {"panel_id": 0, "first_axis": 2, "values": [0.5]}, "under 2; got 2"),
        ("set_context", {"name": "wind", "value": 3.0}, "from 0 to 2; got 3"),
        ("take_control", {"panel_id": 0, "agent_index": 1}, "under 1; got 1"),
        ("remove_panel", {"panel_id": 7}, "panel_id=7"),
    ],
)
def test_invalid_command_changes_nothing(session, command_type, fields, message):
    state = describe_session(session)
    with pytest.raises(InputError, match=message):
        send_command(session, command_type, **fields)
    assert describe_session(session) == state


def test_real_time_episodes_start_with_the_first_key(session):
    send_command(session, "take_control", panel_id=0)
    session.advance(0.03)
    assert [panel["step_count"] for panel in read_frame(session)] == [0, 0]
    send_command(session, "set_held_controls", control_indices=[1])
    session.advance(0.03)
    assert [panel["step_count"] for panel in read_frame(session)] == [1, 1]


@pytest.mark.parametrize("agent_index", [0, 1])
def test_turn_based_game_waits_for_legal_moves_and_credits_the_person(agent_index):
    with open_session(*make_family(f"{turn_based_games.__file__}:ScriptedAecGame", features=["move"])) as session:
        send_command(session, "take_control", panel_id=0, agent_index=agent_index)
        game = get_env(session, 0)
        move_count = 0
        for _ in range(40):
            session.advance(1.0)
            panel, _ = read_frame(session)
            if panel["is_over"]:
                assert game.move_index == game.script.length
                send_command(session, "restart", use_new_seed=True)
            elif panel["is_waiting"]:
                move_index = game.move_index
                illegal_action = int(game.script.illegal_actions[move_index])
                assert game.script.players[move_index] == agent_index
                assert illegal_action not in panel["legal_controls"]
                for action, expected_index in [
                    (illegal_action, move_index),
                    (panel["legal_controls"][-1], move_index + 1),
                ]:
                    send_command(session, "set_held_controls", control_indices=[action])
                    send_command(session, "set_held_controls", control_indices=[])
                    session.advance(0.0)
                    assert game.move_index == expected_index
                reward = game.script.rewards[move_index, agent_index] * (1 + action)
                assert read_frame(session)[0]["return"]["current"] == panel["return"]["current"] + reward
                move_count += 1
        assert move_count > 3


def test_reloaded_family_keeps_the_targets_and_frees_a_removed_member(session):
    send_command(session, "set_target", panel_id=0, name="side", value=15.0)
    family, _ = make_family(seed=1)
    family.remove(MARKUP_NAME)
    session.replace_family(family)
    first, second = describe_session(session)["panels"]
    assert first["targets"] == {"side": 15}
    assert (second["member"], second["latent"]) == (None, [0, 1])


def test_waiting_for_a_checkpoint_ends_when_training_writes_one(tmp_path, monkeypatch):
    directory = RunDirectory(tmp_path)
    directory.mark_unfinished()
    monkeypatch.setattr(time, "sleep", lambda seconds: directory.family.touch())
    wait_for_first_checkpoint(directory)
    assert not directory.family.exists()  # nothing holds the lock, so it did not wait
    with directory.locked():
        wait_for_first_checkpoint(directory)
    assert directory.family.exists()


@given(st.sampled_from([Sphere(3), Ball(3)]), st.integers(0, 2), st.floats(-1, 1), st.integers(0, 9))
def test_latent_axis_takes_its_value_and_the_latent_stays_in_its_space(space, axis, value, seed):
    start = space.sample(1, np.random.default_rng(seed))[0] if seed else np.zeros(3, np.float32)
    latent = set_latent_axes(space, start, axis, [value])
    assert latent[axis] == pytest.approx(value, abs=1e-5)
    np.testing.assert_allclose(space.project(latent), latent, atol=1e-5)


def test_finite_latent_axis_selects_a_one_hot_latent():
    assert set_latent_axes(Finite(3), np.float32([1, 0, 0]), 2, [1]).tolist() == [0, 0, 1]


def test_only_floating_point_state_is_interpolated():
    state = interpolate_states((np.float32(2), np.int32(0)), (np.float32(6), np.int32(4)), 0.25)
    assert state == (3, 4)
