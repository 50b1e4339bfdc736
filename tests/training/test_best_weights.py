import shutil
import warnings
from contextlib import closing
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from probes import SMALL_PPO, SMALL_SAC, TargetEnv

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.training import fallback, loop
from manyways.training import trainer as trainer_module
from manyways.training.best_weights import BestWeights
from manyways.training.fallback import is_collapse
from manyways.training.loggers import describe_run

PPO_SETTINGS = SMALL_PPO | {"ppo.anneal": False}
PPO_ITERATION_STEPS = 320
SAC_ITERATION_STEPS = 64
SLOT_COUNT = 8


class ReversedObjective(manyways.Method):
    """Maximizes the return for `healthy_iterations`, and then minimizes it."""

    healthy_iterations: int = 40

    def init(self, setup, obs_size, rng):
        return np.array(self.healthy_iterations, np.int32)

    def observe(self, state, steps, lens, key):
        return state - 1

    def weights(self, state, batch, lens):
        return {"task": jnp.where(state >= 0, 1.0, -1.0) * jnp.ones_like(batch.reward)}


class ReversedReward(ReversedObjective):
    """For SAC, where a negative weight would also reverse the entropy term and diverge."""

    def rewards(self, state, batch, lens):
        return {"task": jnp.where(state >= 0, batch.reward, -batch.reward)}

    def weights(self, state, batch, lens):
        return {}


def train_ppo(iteration_count, **arguments):
    arguments = {"method": ReversedObjective(), "settings": PPO_SETTINGS, "progress": False} | arguments
    return manyways.train(TargetEnv(), steps=iteration_count * PPO_ITERATION_STEPS, **arguments)


def resume_ppo(path, **arguments):
    return manyways.resume(path, env=TargetEnv(), method=ReversedObjective(), progress=False, **arguments)


def compute_anchor_return(family):
    """Return the mean of TargetEnv's main reward term. A random policy has -2.4."""
    targets = np.linspace(1.5, 3.5, 9)
    actions = [family.act(np.float32([target, 7]), family.anchor, deterministic=True) for target in targets]
    return -np.mean((np.array(actions)[:, 0] - targets) ** 2)


def record_windows(iteration_metrics):
    """Return the `BestWeights` after `iteration_metrics`, with each iteration's index in place of its policy."""
    best_weights = BestWeights.initialize(0)
    for index, metrics in enumerate(iteration_metrics):
        best_weights = best_weights.start_window_if_due(index, 80 * index, SLOT_COUNT)
        best_weights = best_weights.add_iteration(metrics, SLOT_COUNT)
    return best_weights


def make_metrics(mean_return, length_sum=80):
    return {"steps": 80, "episodes": 8, "return_sum": 8 * mean_return, "length_sum": length_sum}


@pytest.fixture(scope="module")
def collapsed_run(tmp_path_factory):
    run = SimpleNamespace(path=tmp_path_factory.mktemp("collapsed"), updates=[])
    with pytest.warns(UserWarning, match="collapsed") as records:
        run.family = train_ppo(72, out=run.path, callback=run.updates.append)
    run.message = str(records[-1].message)
    return run


def test_the_best_window_has_the_policy_of_its_first_iteration():
    best_weights = record_windows([make_metrics(value) for value in [1] * 4 + [4, 6, 5, 5] + [9, 0, 0, 0] + [9]])
    best = best_weights.best
    assert (best.policy, best.start_steps, best.mean_return, best_weights.first_return) == (4, 320, 5, 1)


def test_a_window_is_incomplete_while_only_short_episodes_have_ended():
    assert record_windows([make_metrics(1, length_sum=16)] * 8).best.episodes == 0


@pytest.mark.parametrize(
    ("best", "final", "noise", "expected"),
    [(10, -5, 1, True), (10, 4, 1, True), (10, 6, 1, False), (10, 4, 10, False), (0, -50, 1, False)],
    ids=["below-random", "loses-60-percent", "loses-40-percent", "within-noise", "never-learned"],
)
def test_a_collapse_is_a_significant_loss_of_half_the_gain(best, final, noise, expected):
    residuals = np.tile([-1.0, 1.0], 16)
    assert is_collapse(np.full(32, best), final + noise * residuals, np.sort(residuals)) == expected


def test_a_collapsed_run_saves_its_best_weights(collapsed_run):
    assert compute_anchor_return(collapsed_run.updates[-1].family) < -2.4
    assert compute_anchor_return(manyways.load(collapsed_run.path)) > -0.5


def test_the_warning_and_the_summary_give_both_returns_and_the_step(collapsed_run):
    result = manyways.load(collapsed_run.path).summary["fallback"]
    assert result["final_return"] < -2.4 < result["best_return"]
    assert f"weights at {result['steps']:,} steps" in collapsed_run.message
    assert all(fallback.format_number(result[key]) in collapsed_run.message for key in ("best_return", "final_return"))


def test_a_healthy_run_has_the_weights_of_an_untracked_run_without_an_evaluation(monkeypatch):
    monkeypatch.setattr(fallback, "_evaluate_policy", lambda *_: pytest.fail("evaluated a healthy run"))
    family = train_ppo(40)
    monkeypatch.setattr(trainer_module, "can_fall_back", lambda *_: False)
    assert "fallback" not in family.summary
    assert family.compute_digest() == train_ppo(40).compute_digest()


def test_a_drop_that_evaluation_does_not_confirm_keeps_the_final_weights(monkeypatch):
    monkeypatch.setattr(fallback, "_has_training_return_dropped", lambda _: True)
    updates = []
    family = train_ppo(40, callback=updates.append)
    assert family.compute_digest() == updates[-1].family.compute_digest()


def test_resuming_a_finished_run_keeps_its_fallback_and_its_members(collapsed_run, tmp_path):
    path = shutil.copytree(collapsed_run.path, tmp_path / "run")
    with manyways.edit_run(path) as family:
        family.add("named", [1, 0, 0])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        resumed = resume_ppo(path)
    assert (resumed.compute_digest(), list(resumed.members)) == (collapsed_run.family.compute_digest(), ["named"])


def test_an_extension_restores_the_best_weights_from_the_checkpoint(collapsed_run, tmp_path):
    with pytest.warns(UserWarning, match="collapsed"):
        extended = resume_ppo(shutil.copytree(collapsed_run.path, tmp_path / "run"), steps=80 * PPO_ITERATION_STEPS)
    assert extended.summary["steps"] == 80 * PPO_ITERATION_STEPS
    assert extended.compute_digest() == collapsed_run.family.compute_digest()


def test_a_warm_start_does_not_inherit_the_state_after_a_collapse(collapsed_run):
    with pytest.warns(UserWarning, match="does not inherit .* the critic, .* after its collapse"):
        family = train_ppo(8, start_from=collapsed_run.path)
    assert "fallback" not in family.summary


def test_the_fused_executor_falls_back(monkeypatch):
    monkeypatch.setattr(loop, "make_executor", loop.FusedExecutor)
    with pytest.warns(UserWarning, match="collapsed"):
        assert compute_anchor_return(train_ppo(72)) > -0.5


def test_sac_falls_back():
    method = ReversedReward(healthy_iterations=60)
    with pytest.warns(UserWarning, match="collapsed.*sac.learning_rate"):
        family = manyways.train(
            TargetEnv(), method=method, steps=100 * SAC_ITERATION_STEPS, settings=SMALL_SAC, progress=False
        )
    assert compute_anchor_return(family) > -0.5


@pytest.mark.parametrize(
    ("env", "values", "expected"),
    [
        ("soccer", {}, False),
        ("soccer", {"rewards": "individual"}, False),
        ("soccer", {"rewards": "shared"}, True),
        ("cartpole", {"quality": 0}, False),
        ("cartpole", {"quality": 0, "method": "plain"}, True),
    ],
)
def test_weights_are_tracked_only_where_a_healthy_return_cannot_decrease(env, values, expected, monkeypatch):
    monkeypatch.setattr(trainer_module.Trainer, "start_episodes", lambda _: None)  # avoids compilation
    with closing(trainer_module.Trainer(build_run_spec(env, values))) as trainer:
        assert (trainer.best_weights is not None) == expected


def test_a_run_without_an_anchor_falls_back(monkeypatch):
    monkeypatch.setattr(trainer_module, "can_fall_back", lambda *_: True)
    with pytest.warns(UserWarning, match="collapsed"):
        result = train_ppo(72, quality=0).summary["fallback"]
    assert result["final_return"] < -2.4 < result["best_return"]


def test_the_first_line_names_the_epochs_the_entropy_and_the_budget():
    run_spec = build_run_spec("cartpole", {"steps": 5000, "ppo": {"epochs": 3}})
    assert describe_run(run_spec).endswith("; 3 epochs of 16 minibatches, entropy 0.01; 5,000 steps in total.")
