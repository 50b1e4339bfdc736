import math
import shutil
from contextlib import closing

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import SMALL_PPO, SMALL_SAC, TargetEnv

import manyways
from manyways import InputError
from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import unflatten_keys
from manyways.training.teacher import apply_teacher
from manyways.training.trainer import Trainer

STEPS_PER_ITERATION = 320
PPO_SETTINGS = SMALL_PPO | {"cloning.steps": 640, "cloning.critic_steps": 320, "cloning.updates": 600, "quality": 0}
STAGE_STEPS = 4 * STEPS_PER_ITERATION  # two rollouts to label, one for the normalizer and one for the critic


class UnrewardedChoiceEnv(gymnasium.Env):
    """Every reward is 0, so only a teacher can make the policy prefer an action. Action 2 is illegal."""

    observation_space = spaces.Dict({"side": spaces.Discrete(2)})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"side": self.np_random.integers(2)}, {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        return {"side": 0}, 0.0, True, False, {"action_mask": np.int8([1, 1, 0])}


def predict_opposite_side(obs):
    return np.array(1 - obs["side"]), None


def train_with_teacher(steps, **arguments):
    arguments = {"teacher": predict_opposite_side, "settings": PPO_SETTINGS, "progress": False} | arguments
    return manyways.train(UnrewardedChoiceEnv, steps=steps, **arguments)


def compute_probabilities(family):
    """Return the action probabilities for the sides 0 and 1, each with another latent."""
    distribution = family.policy.compute_stacked_distribution(
        np.eye(2, dtype=np.float32), np.eye(2, 3, dtype=np.float32), np.zeros((2, 0)), np.array([[1, 1, 0]] * 2, bool)
    )
    return np.exp(distribution.log_probs[:, 0])


@pytest.fixture(scope="module")
def cloned_run(tmp_path_factory):
    """A run whose budget ends with the cloning stage."""
    path = tmp_path_factory.mktemp("cloned")
    train_with_teacher(STAGE_STEPS, out=path)
    return path


def test_the_clone_takes_the_teachers_action_with_smoothing_over_the_legal_ones(cloned_run):
    expected = [[0.025, 0.975, 0], [0.975, 0.025, 0]]
    np.testing.assert_allclose(compute_probabilities(manyways.load(cloned_run)), expected, atol=0.01)


def test_the_steps_of_the_cloning_stage_are_counted(cloned_run):
    assert manyways.load(cloned_run).summary["steps"] == STAGE_STEPS


def test_a_run_resumes_without_its_teacher(cloned_run, tmp_path):
    steps = STAGE_STEPS + STEPS_PER_ITERATION
    path = shutil.copytree(cloned_run, tmp_path / "run")
    family = manyways.resume(path, env=UnrewardedChoiceEnv, steps=steps, progress=False)
    assert family.summary["steps"] == steps
    assert compute_probabilities(family).argmax(-1).tolist() == [1, 0]


def test_a_warm_start_does_not_inherit_the_teacher(cloned_run):
    assert build_run_spec(UnrewardedChoiceEnv, {"start_from": cloned_run}).config.teacher is None


def test_sac_clones_demonstrations_and_then_trains_only_its_critics(tmp_path):
    obs = np.stack([np.linspace(1.5, 3.5, 64), np.full(64, 7)], -1).astype(np.float32)
    actions = np.stack([5 - obs[:, 0], np.ones(64)], -1)  # far from the optimum, so an actor update would show
    np.savez(tmp_path / "steps.npz", observations=obs, actions=actions)
    settings = SMALL_SAC | {"teacher": tmp_path / "steps.npz", "cloning.critic_steps": 640, "cloning.updates": 600}
    with closing(Trainer(build_run_spec(TargetEnv, unflatten_keys(settings | {"method": "plain"})))) as trainer:
        initial_critics = trainer.learner_state.critics.networks
        apply_teacher(trainer)
    latents = trainer.setup.latents.sample(64, np.random.default_rng(0))
    distribution = trainer.policy.compute_stacked_distribution(obs, latents, np.zeros((64, 0)), None)
    np.testing.assert_allclose(trainer.policy.spec.actions.decode(distribution.mode()), actions, atol=0.15)
    np.testing.assert_allclose(distribution.log_std, math.log(0.2), atol=0.15)
    assert not jax.tree.all(jax.tree.map(np.array_equal, initial_critics, trainer.learner_state.critics.networks))


def test_invalid_demonstrations_leave_the_run_directory_free(tmp_path):
    np.savez(tmp_path / "steps.npz", **{"observations.side": [0], "actions": [[0, 1]]})
    settings = SMALL_PPO | {"quality": 0}
    with pytest.raises(InputError, match=r"'actions' has shape \(1, 2\)"):
        train_with_teacher(STAGE_STEPS, teacher=tmp_path / "steps.npz", settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run" / "config.toml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"teacher": None}, r"cloning\.\w+ has no effect: the run has no teacher"),
        ({"teacher": "steps.npz"}, r"cloning\.steps has no effect"),
        ({"teacher": "model.zip", "settings": SMALL_PPO}, "teacher must be a function .* got 'model.zip'"),
        ({"settings": PPO_SETTINGS | {"network.recurrent": True}}, r"teacher requires network\.recurrent=false"),
        ({"start_from": "runs/earlier"}, "teacher cannot be combined with start_from"),
    ],
)
def test_an_unusable_teacher_setting_is_refused_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        train_with_teacher(STAGE_STEPS, **arguments)
