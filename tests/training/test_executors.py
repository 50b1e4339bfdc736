from types import SimpleNamespace

import jax
import numpy as np
import pytest
from probes import SMALL_PPO, SMALL_SAC, ConstantRewardEnv, TargetEnv

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import deep_merge, unflatten_keys
from manyways.pipeline.training import TrainingJob, run_training_jobs
from manyways.storage.run_directory import RunDirectory
from manyways.training.fused_executor import FusedExecutor
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

SAC_STEPS = 640  # 10 iterations, of which 4 are warm-up


def make_run_spec(env, settings, **overrides):
    return build_run_spec(env, deep_merge(unflatten_keys(settings), {"quality": 0, **overrides}))


def make_sac_trainer(seed):
    return Trainer(make_run_spec(TargetEnv(), SMALL_SAC, steps=SAC_STEPS, seed=seed, sac={"anneal": True}))


def assert_trees_close(actual, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), actual, expected)


@pytest.fixture
def use_gpu_code_paths(monkeypatch):
    """Return a function that switches to the GPU's code paths and compiler options, on whatever device there is."""
    return lambda: monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_ppo_gives_the_same_weights_under_both_executors(use_gpu_code_paths):
    # Two chunks, with both terminated and truncated episodes.
    run_spec = make_run_spec("cartpole", SMALL_PPO | {"ppo.epochs": 1}, steps=6000, max_steps=17)
    (threaded,) = run_training_jobs([TrainingJob(run_spec, None)])
    use_gpu_code_paths()
    (fused,) = run_training_jobs([TrainingJob(run_spec, None)])
    assert fused.summary["steps"] == threaded.summary["steps"]
    assert_trees_close(fused.policy.actor, threaded.policy.actor, atol=1e-3)


@pytest.fixture(scope="module")
def sac_runs():
    """Seed 0 under the threaded executor, and seeds 0 and 1 under one fused executor."""
    threaded = make_sac_trainer(0)
    with ThreadedExecutor(threaded) as executor:
        threaded_metrics = [executor.run_iteration(iteration / 10) for iteration in range(10)]
    fused = [make_sac_trainer(0), make_sac_trainer(1)]
    initial_replay = fused[0].learner_state.replay
    fused_metrics, _ = FusedExecutor(fused).run_chunk([0, 0])
    return SimpleNamespace(
        threaded=threaded,
        threaded_metrics=threaded_metrics,
        fused=fused,
        fused_metrics=fused_metrics,
        initial_replay=initial_replay,
    )


def test_sac_gives_the_same_state_under_both_executors(sac_runs):
    same_seed, other_seed = sac_runs.fused
    assert_trees_close(same_seed.learner_state, sac_runs.threaded.learner_state, atol=1e-3)
    assert not np.allclose(*(run.policy.actor.network.head.bias for run in (same_seed, other_seed)), atol=1e-3)


def test_sac_gives_the_same_metrics_under_both_executors(sac_runs):
    assert ["value_loss" in metrics for metrics in sac_runs.fused_metrics] == [False] * 4 + [True] * 6
    assert_trees_close(sac_runs.fused_metrics, sac_runs.threaded_metrics, atol=1e-3)


def test_the_fused_executor_donates_the_replay_buffer(sac_runs):
    assert sac_runs.initial_replay.transitions.reward.is_deleted()


def test_seeds_trained_together_equal_seeds_trained_alone_with_their_own_budgets(tmp_path):
    run_specs = [make_run_spec("cartpole", SMALL_PPO, seed=seed, steps=640 * (seed + 1)) for seed in (0, 1)]
    together = run_training_jobs([TrainingJob(run_specs[seed], RunDirectory(tmp_path / str(seed))) for seed in (0, 1)])
    for seed, family in enumerate(together):
        (alone,) = run_training_jobs([TrainingJob(run_specs[seed], None)])
        assert manyways.load(tmp_path / str(seed)).summary["steps"] == alone.summary["steps"]
        assert_trees_close(family.policy.actor, alone.policy.actor, atol=1e-4)
    assert not np.allclose(*(jax.tree.leaves(family.policy.actor)[0] for family in together), atol=0.1)


def test_a_non_finite_reward_in_the_middle_of_a_fused_chunk_is_reported_with_its_step(use_gpu_code_paths):
    class InfiniteRewardEnv(ConstantRewardEnv):
        def step(self, step_count, action, noise, context):
            step_count, outcome = super().step(step_count, action, noise, context)
            return step_count, outcome._replace(reward=outcome.reward / (step_count != 11))

    use_gpu_code_paths()
    settings = SMALL_PPO | {"ppo.rollout": 4, "max_steps": 20, "method": "plain", "quality": 0}
    with pytest.raises(manyways.InputError, match="infinite reward at step 11"):
        manyways.train(InfiniteRewardEnv(), settings=settings, progress=False)


def test_a_rollout_error_releases_the_update_that_waits_for_it(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("simulated rollout failure")

    trainer = make_sac_trainer(0)
    monkeypatch.setattr(trainer.collector, "collect", raise_error)
    with pytest.raises(RuntimeError, match="simulated rollout failure"), ThreadedExecutor(trainer) as executor:
        executor.run_iteration(0)
