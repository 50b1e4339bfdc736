import re
import warnings

import pytest
from probes import CounterEnv, TwoOptimaBandit

from manyways import InputError
from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import unflatten_keys


def set_gravity(env, value):
    env.gravity = value


@pytest.mark.parametrize(
    ("env", "other_settings", "key", "value"),
    [
        ("cartpole", {"features": [0]}, "adap.alpha", 0.5),
        ("cartpole", {}, "method_args.strength", 1),
        ("Pendulum-v1", {"features": [0]}, "ppo.learning_rate", 0.01),
        ("cartpole", {}, "sac.tau", 0.1),
        ("cartpole", {"features": [0, 1]}, "network.latent_size", 3),
        ("cartpole", {"method": "duplex"}, "network.latent_size", 4),
        ("cartpole", {"members": 3, "network.kind": "modulated"}, "network.member_heads", True),
        ("cartpole", {"adap.axes": True}, "adap.steering", 1),
        ("cartpole", {"adap.axes": True}, "adap.rescue", 1),
        ("cartpole", {"adap.axes": True}, "adap.spread", 1),
        ("cartpole", {"quality": 0}, "adap.spread", 1),
        ("cartpole", {"members": 3}, "adap.sampled_latents", 4),
        ("cartpole", {"method": "duplex", "duplex.gate": False}, "duplex.rescue", 1),
        ("cartpole", {"method": "duplex"}, "duplex.average_twins", False),
        ("cartpole", {"method": "duplex", "duplex.gate": True}, "quality", 0),
        ("cartpole", {"method": "domino"}, "quality", 0),
        ("cartpole", {"method": "domino"}, "domino.distance", 1),
        ("cartpole", {}, "workers", 2),
        ("cartpole", {}, "rewards", "shared"),
        ("soccer", {"agents": "*"}, "others", "random"),
        (TwoOptimaBandit(), {}, "env_args.reward_scale", 2),
        (CounterEnv, {}, "setters.gravity", set_gravity),
        ("cartpole", {"context.gravity": (5, 15)}, "setters.gravity", set_gravity),
        ("cartpole", {"members": 8}, "offer", 2),
        ("cartpole", {"offer": 0}, "identification_episodes", 4),
        ("cartpole", {"report": False}, "clips", True),
    ],
)
def test_setting_without_effect_is_rejected_by_name(env, other_settings, key, value):
    with pytest.raises(InputError, match=f"The setting {re.escape(key)} has no effect"):
        build_run_spec(env, unflatten_keys(other_settings | {key: value}))


def test_duplex_without_a_floor_has_no_gate():
    assert not build_run_spec("cartpole", {"method": "duplex", "quality": 0}).config.duplex.gate


def test_member_heads_are_rejected_for_continuous_latents_with_an_anchor():
    with pytest.raises(InputError, match=r"network\.member_heads=true needs a finite family"):
        build_run_spec("cartpole", {"network": {"member_heads": True}})


def test_recipe_may_have_a_table_for_another_method():
    assert build_run_spec("multigoal", {"method": "plain"}).config.method == "plain"


def test_file_with_a_table_for_another_method_is_rejected(tmp_path):
    (tmp_path / "a.toml").write_text('env = "cartpole"\nduplex.strength = 2\n')
    with pytest.raises(InputError, match=r"duplex\.strength has no effect"):
        build_run_spec(tmp_path / "a.toml", {"seed": 1})


def test_overriding_the_method_of_a_file_leaves_its_table_unused(tmp_path):
    (tmp_path / "a.toml").write_text('env = "cartpole"\nmethod = "duplex"\nduplex.strength = 2\n')
    assert build_run_spec(tmp_path / "a.toml", {"method": "plain"}).config.method == "plain"


def test_stored_config_warns_only_of_an_edited_setting_without_effect(tmp_path):
    text = build_run_spec("cartpole", {}).config.as_toml()
    (tmp_path / "config.toml").write_text(text.replace("steering = 0.5", "steering = 2"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        build_run_spec(tmp_path / "config.toml", {})
    assert [str(warning.message).split(":")[0] for warning in caught] == ["The setting adap.steering has no effect"]
