import shutil
import warnings
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import SMALL_PPO, CounterEnv
from typer.testing import CliRunner

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.cli import app
from manyways.core.config_base import unflatten_keys
from manyways.training.inherited_state import load_inherited_fields
from manyways.training.trainer import Trainer


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def warm_start(cartpole_run, tmp_path_factory):
    """A warm start from a copy of `cartpole_run`. The copy is deleted afterwards."""
    directory = tmp_path_factory.mktemp("warm_start")
    source = shutil.copytree(cartpole_run, directory / "source")
    files_before = read_files(source)
    arguments = ["train", "cartpole", "--context", "gravity=11", "--steps", "8k", "--set", "report=false"]
    result = CliRunner().invoke(app, [*arguments, "--from", str(source), "--out", str(directory / "new")])
    files_after = read_files(source)
    shutil.rmtree(source)
    return SimpleNamespace(
        path=directory / "new", stdout=result.stdout, files_before=files_before, files_after=files_after
    )


def test_a_warm_start_does_not_modify_the_source_run(warm_start):
    assert warm_start.files_after == warm_start.files_before


def test_a_warm_start_prints_how_each_member_changed(warm_start, cartpole_run):
    assert warm_start.stdout.count("->") >= 2 * len(manyways.load(cartpole_run).members)


def test_a_warm_start_keeps_the_members_latents(warm_start, cartpole_run):
    family = manyways.load(warm_start.path)
    for name, member in manyways.load(cartpole_run).members.items():
        np.testing.assert_array_equal(family.members[name].latent, member.latent)


def test_a_warm_start_has_a_higher_return_than_a_new_run_of_equal_length(warm_start):
    control = manyways.train("cartpole", steps=8000, settings={"network.width": 16, "offer": 0}, progress=False)
    assert manyways.load(warm_start.path).summary["mean_return"] > 150 > 2 * control.summary["mean_return"]


def test_a_warm_start_resumes_without_the_source_run(warm_start, cartpole_run, tmp_path, recwarn):
    resumed = manyways.resume(shutil.copytree(warm_start.path, tmp_path / "run"), steps=12_000, progress=False)
    assert set(resumed.members) >= set(manyways.load(cartpole_run).members)
    assert not [warning for warning in recwarn if "inherit" in str(warning.message)]


def inherit_state(source, **overrides):
    run_spec = build_run_spec("cartpole", {"start_from": source, **overrides})
    with closing(Trainer(run_spec)) as trainer:
        state = trainer.learner_state
        return state._replace(**load_inherited_fields(run_spec, trainer.learner, state))


def has_optimizer_history(state):
    return all(np.any(leaf) for leaf in jax.tree.leaves(state.actor_optimizer_state))


def test_a_matching_checkpoint_is_inherited_without_a_warning(cartpole_run):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert has_optimizer_history(inherit_state(cartpole_run))


def test_a_missing_checkpoint_gives_a_warning_that_names_what_is_not_inherited(cartpole_run_copy):
    (cartpole_run_copy / "checkpoint.safetensors").unlink()
    with pytest.warns(UserWarning, match="does not inherit the actor's optimizer state, the critic, .* no checkpoint"):
        assert not has_optimizer_history(inherit_state(cartpole_run_copy))


def test_other_features_of_the_same_count_do_not_inherit_the_state_that_depends_on_them(cartpole_run):
    feature_count = len(build_run_spec("cartpole", {}).task.features)
    with pytest.warns(UserWarning, match="does not inherit the feature statistics, the method's state: "):
        state = inherit_state(cartpole_run, features=list(range(feature_count)))
    assert has_optimizer_history(state)
    assert state.statistics.features.count == 0


def test_axes_are_inherited_without_the_old_returns_even_with_other_env_counts(cartpole_run):
    method_state = inherit_state(cartpole_run, ppo={"envs": 8}).method_state
    assert method_state.log_multipliers.any()
    assert not len(method_state.features.log.select_since(0).returns)
    assert not method_state.controller.episode_counts.any()


@pytest.mark.parametrize(("overrides", "expected"), [({}, 0.0002), ({"ppo": {"learning_rate": 0.01}}, 0.01)])
def test_learning_rate_is_a_tenth_of_the_default_unless_it_is_set(overrides, expected, cartpole_run):
    config = build_run_spec("cartpole", {"start_from": cartpole_run, **overrides}).config
    assert config.ppo.learning_rate == pytest.approx(expected)


def test_a_context_that_the_policy_cannot_observe_is_rejected(cartpole_run):
    with pytest.raises(manyways.InputError, match=r"context\.gravity: .* Use `randomize`"):
        build_run_spec("cartpole", {"start_from": cartpole_run, "context": {"gravity": (5, 15)}})


def test_an_observed_context_cannot_be_hidden():
    source = Path(__file__).parents[1] / "stored/format-1/point-domino-sac-history"
    (name, *_) = manyways.load(source).policy.spec.context_names
    with pytest.raises(manyways.InputError, match=rf"randomize\.{name}: .* Use `context`"):
        build_run_spec("point", {"start_from": source, "randomize": {name: (0, 1)}})


def make_game(ammo=2, **extra_spaces):
    return CounterEnv(observation_space=spaces.Dict(ammo=spaces.Discrete(ammo), **extra_spaces))


@pytest.fixture(scope="module")
def game_family():
    """An untrained family: a warm start is rejected before it reads the weights."""
    run_spec = build_run_spec(make_game, unflatten_keys(SMALL_PPO | {"quality": 0}))
    with closing(Trainer(run_spec)) as trainer:
        return manyways.Family(trainer.policy, run_spec.config.as_dict())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env_args": {"ammo": 3}}, r"'ammo' was Discrete\(2\) in training, and is now Discrete\(3\)"),
        ({"settings": {"env": lambda: make_game(fuel=spaces.Discrete(2))}}, "'fuel' was absent"),
        ({"settings": {"network.width": 8}}, r"cannot change the network\.width"),
        ({"history": 2}, "cannot change the history"),
    ],
)
def test_a_changed_space_or_network_is_rejected_with_its_key(overrides, message, game_family, tmp_path):
    with pytest.raises(manyways.InputError, match=message):
        manyways.train(make_game, start_from=game_family, out=tmp_path / "new", **overrides)
    assert not (tmp_path / "new").exists()
