from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from manyways import InputError
from manyways.cli.playing import parse_key_bindings
from manyways.core.action_layout import ActionLayout
from manyways.viewer.controls import HumanPlayer, build_control_scheme


def make_scheme(space, name="custom", keys=None):
    task = SimpleNamespace(name=name, actions=ActionLayout.from_space(space, "action"))
    return build_control_scheme(task, 0, keys or {})


def press_keys(scheme, *keys, mask=None):
    all_keys = [control.key for control in scheme.controls]
    return scheme.layout.decode(scheme.compute_action([all_keys.index(key) for key in keys], mask))


def test_idle_action_is_zero_in_the_units_of_the_environment():
    scheme = make_scheme(spaces.Box(np.float32([0, -1, 2, -np.inf]), np.float32([1, 3, 4, np.inf])))
    np.testing.assert_allclose(press_keys(scheme), [0, 0, 2, 0])


def test_opposite_keys_cancel():
    np.testing.assert_allclose(press_keys(make_scheme(spaces.Box(-1, 1, (2,))), "left", "right", "up"), [0, 1])


def test_mixed_action_takes_the_last_option_and_the_continuous_value():
    scheme = make_scheme(spaces.Tuple([spaces.Box(-2, 2, (1,)), spaces.Discrete(3)]))
    value, option = press_keys(scheme, "2", "left", "1")
    assert (value.tolist(), option) == ([-2], 1)


def test_action_is_legal_even_if_the_key_and_the_idle_action_are_not():
    assert press_keys(make_scheme(spaces.Discrete(4)), "1", mask=np.array([False, False, True, True])) == 2


def test_left_key_steers_a_racing_car_counterclockwise():
    steering, pedal = press_keys(make_scheme(spaces.Box(-1, 1, (2,)), "racing"), "left", "up")
    assert steering > 0
    assert pedal == 1


def test_tap_between_two_steps_counts_for_one_step():
    player = HumanPlayer(make_scheme(spaces.Discrete(3)), 0, waits_for_move=False)
    player.set_held_controls([2])
    player.set_held_controls([])
    assert player.compute_action(None) == [2]
    player.clear_presses()
    assert player.compute_action(None) == [0]


def test_key_options_replace_the_default_bindings():
    scheme = make_scheme(spaces.Discrete(3), keys=parse_key_bindings(["0=2", "idle=1"]))
    assert [control.key for control in scheme.controls] == [None, "1", "0"]
    assert (press_keys(scheme, "0"), press_keys(scheme)) == (2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("left", "--key must be"),
        ("Enter=1", "one lowercase character"),
        ("a=3", "must be 0 to 2; got 3"),
        ("a=2:0", "must be 0 to 1; got 2"),
        ("a=1:1.5", "must be -1 to 1; got 1.5"),
    ],
)
def test_invalid_key_option_names_the_expected_value(text, message):
    with pytest.raises(InputError, match=message):
        make_scheme(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]), keys=parse_key_bindings([text]))
