from dataclasses import replace

import gymnasium
import jax
import numpy as np
import pytest
from probes import LATENTS, SMALL_PPO, CounterEnv, DelayedCueEnv

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.evaluation.evaluator import Evaluator
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

SEED = (0,)


class RandomLengthEnv(CounterEnv):
    """An episode lasts 5 or 500 steps, depending on its seed."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([5, 500])
        return result


def make_policy(task, history=1):
    spec = PolicySpec(task.obs, task.actions, LATENTS, NetworkSettings(width=8, head_gain=1), history=history)
    return Policy.initialize(spec, np.random.default_rng(history))


@pytest.fixture
def host_evaluator():
    """An evaluator on Gymnasium's CartPole, and the list of instance counts that it has opened."""
    task = build_run_spec("CartPole-v1", {"workers": 1}).task
    opened_counts = []

    def open_envs(num_envs):
        opened_counts.append(num_envs)
        return task.env_factory.open(num_envs)

    counting_task = replace(task, env_factory=replace(task.env_factory, open=open_envs))
    with Evaluator(counting_task, make_policy(task)) as evaluator:
        yield evaluator, opened_counts


def test_evaluator_opens_instances_only_as_calls_need_them(host_evaluator):
    evaluator, opened_counts = host_evaluator
    assert opened_counts == []
    for episodes in (3, 2, 40, 5):
        evaluator.evaluate_random_policy(episodes, SEED)
    assert opened_counts == [3, 32]


def test_results_do_not_depend_on_the_number_of_open_instances(host_evaluator):
    evaluator, _ = host_evaluator
    with_three_open = evaluator.evaluate_random_policy(3, SEED)
    evaluator.evaluate_random_policy(32, SEED)
    jax.tree.map(np.testing.assert_array_equal, evaluator.evaluate_random_policy(3, SEED), with_three_open)


def test_policies_with_different_histories_share_an_evaluator():
    task = build_run_spec(DelayedCueEnv(), {}).task
    policies = [make_policy(task, history) for history in (1, 3)]
    latents = LATENTS.sample(2, np.random.default_rng(0))
    shared = Evaluator(task, *policies, deterministic=True, max_num_envs=8)
    groups = {"stateless": shared.assign_policy(0, latents), "stacked": shared.assign_policy(1, latents)}
    results = shared.evaluate_groups(groups, 4, SEED)
    assert not np.allclose(results["stateless"].returns, results["stacked"].returns)
    for name, policy in zip(groups, policies, strict=True):
        expected = Evaluator(task, policy, deterministic=True, max_num_envs=8).evaluate_latents(latents, 4, SEED)
        np.testing.assert_allclose(results[name].returns, expected.returns, atol=1e-6)


@pytest.fixture(scope="module")
def untrained_family():
    return manyways.train(RandomLengthEnv, steps=1, quality=0, settings=SMALL_PPO | {"offer": 2}, progress=False)


@pytest.fixture(scope="module")
def untrained_evaluation(untrained_family):
    return manyways.evaluate(untrained_family, episodes=40, latents=2)


def test_short_episodes_are_not_overrepresented(untrained_evaluation):
    assert 150 < untrained_evaluation.mean_return < 350


def test_every_latent_has_the_same_initial_states(untrained_evaluation):
    first, second = untrained_evaluation.latents
    assert first.mean_return == second.mean_return == untrained_evaluation.random_return


def test_family_that_learned_nothing_has_no_members_and_no_quality(untrained_family, untrained_evaluation):
    assert untrained_family.members == {}
    assert (untrained_evaluation.learned, untrained_evaluation.latents[0].quality) == (False, None)
    assert "Nothing was learned" in untrained_evaluation.notes[0]


def test_truncation_at_the_default_time_limit_is_reported(untrained_family, monkeypatch):
    monkeypatch.setattr("manyways.builders.task.DEFAULT_MAX_STEPS", 50)
    result = manyways.evaluate(untrained_family, episodes=2, latents=1, env=CounterEnv, env_args={"length": 0})
    assert result.mean_return == 50
    assert "truncated at 50 steps" in result.notes[-1]


@pytest.fixture(scope="module")
def cartpole_evaluation(cartpole_run):
    return manyways.evaluate(manyways.load(cartpole_run))


def test_trained_members_are_distinguishable_and_beat_the_random_policy(cartpole_evaluation):
    assert len(cartpole_evaluation.members) >= 2
    assert cartpole_evaluation.member_diversity.traceability > 0.7
    assert cartpole_evaluation.random_return < 30


def run_gymnasium_episode(family, member_name, seed, rng):
    """Return the cart's position at each step."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=200)
    obs, _ = env.reset(seed=seed)
    positions = []
    while True:
        obs, _, terminated, truncated, _ = env.step(family.act(obs, member_name, rng=rng))
        positions.append(obs[0])
        if terminated or truncated:
            return positions


def test_act_on_gymnasium_reproduces_the_evaluation(cartpole_run, cartpole_evaluation):
    family = manyways.load(cartpole_run)
    rng = np.random.default_rng(0)
    for name, member in list(cartpole_evaluation.members.items())[:2]:
        episodes = [run_gymnasium_episode(family, name, seed, rng) for seed in range(12)]
        assert np.mean([len(positions) for positions in episodes]) == pytest.approx(member.mean_return, abs=15)
        mean_position = np.mean([np.mean(positions) for positions in episodes])
        assert mean_position == pytest.approx(member.features["position"], abs=0.2)
        assert member.quality > 0.85


@pytest.fixture(scope="module")
def selected_members(cartpole_run):
    family = manyways.load(cartpole_run)
    family.add("pinned", [0, 0, 1])
    return manyways.select(family, 3, highest=["position"], lowest=["position"])


def test_selection_keeps_and_evaluates_a_pinned_member(selected_members):
    assert selected_members["pinned"].latent.tolist() == [0, 0, 1]
    assert selected_members["pinned"].mean_return > 100


def test_selection_includes_the_requested_extremes(selected_members, cartpole_evaluation):
    selected = [member.features["position"] for name, member in selected_members.items() if name != "pinned"]
    sampled = [member.features["position"] for member in cartpole_evaluation.latents if member.quality >= 0.95]
    assert min(selected) < np.quantile(sampled, 0.15) < np.quantile(sampled, 0.85) < max(selected)
