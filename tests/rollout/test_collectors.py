import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
from probes import LATENTS, CounterEnv, TargetEnv, collect_rollouts

from manyways import InputError
from manyways.builders.run_spec import build_run_spec
from manyways.core.transition import PolicyAssignment
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec
from manyways.policy.random_policy import RandomPolicy
from manyways.rollout.collector import make_collector
from manyways.rollout.host_collector import HostCollector
from manyways.rollout.jax_collector import JaxCollector
from manyways.rollout.shapes import get_rollout_shapes


@pytest.fixture(scope="module", params=[1, 3], ids=["stateless", "history"])
def cartpole_rollouts(request):
    history = request.param
    overrides = {"env_args": {"max_steps": 16}, "context": {"gravity": (5, 15)}, "features": ["lean", 0]}
    task = build_run_spec("cartpole", overrides).task
    jax_collector = JaxCollector(task, task.env_factory.jax_env, 3, 30, LATENTS)
    host_collector = HostCollector(task, task.env_factory.open(3), 30, LATENTS)
    rollouts = [collect_rollouts(task, collector, 2, history) for collector in (jax_collector, host_collector)]
    return task, history, *rollouts


def test_jax_and_host_collectors_return_equal_transitions(cartpole_rollouts):
    _, _, jax_steps, host_steps = cartpole_rollouts
    assert jax_steps.terminated.any()
    assert jax_steps.truncated.any()
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True),
        jax_steps,
        host_steps,
    )


class PoissonStartEnv(TargetEnv):
    def reset(self, key, context):
        count_key, fraction_key = jax.random.split(key)
        return jax.random.poisson(count_key, 3.0) + jax.random.uniform(fraction_key)


class UndeclaredLengthEnv(TargetEnv):
    """Its episodes terminate after one step, long before the time limit."""

    @property
    def spec(self):
        return dataclasses.replace(TargetEnv().spec, max_steps=1000)


@pytest.mark.parametrize("env", [UndeclaredLengthEnv(), PoissonStartEnv()], ids=["short", "poisson"])
def test_every_episode_of_a_jax_environment_has_its_own_start_state(env):
    steps = collect_rollouts(build_run_spec(env, {}).task, num_rollouts=2)
    assert steps.terminated.all()
    assert len(np.unique(steps.obs[..., 0])) == steps.terminated.size


def test_rollout_shapes_describe_a_collected_rollout(cartpole_rollouts):
    task, history, _, steps = cartpole_rollouts
    policy = Policy.initialize(PolicySpec(task.obs, task.actions, LATENTS, NetworkSettings(), history=history), None)
    expected = jax.tree.map(lambda field: jax.ShapeDtypeStruct(field.shape, field.dtype), steps)
    assert get_rollout_shapes(task, policy, 60, 3) == expected


def test_built_in_cartpole_equals_gymnasium_cartpole():
    steps = collect_rollouts(build_run_spec("cartpole", {}).task, num_rollouts=5).flatten()
    reference = gymnasium.make("CartPole-v1").unwrapped
    for index in range(len(steps.valid)):
        reference.reset()
        reference.state = steps.obs[index].astype(float)
        obs, reward, terminated, *_ = reference.step(int(steps.action[index, 0]))
        np.testing.assert_allclose(steps.next_obs[index], obs, atol=1e-5)
        assert (steps.reward[index], steps.terminated[index]) == (reward, terminated)


@pytest.fixture(scope="module")
def counter_steps():
    """Eight steps of episodes that are three steps long."""
    overrides = {"features": ["depth", "pair"], "context": {"slope": (2, 3)}}
    return collect_rollouts(build_run_spec(CounterEnv, overrides).task)


def test_no_transition_spans_two_episodes(counter_steps):
    assert counter_steps.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert counter_steps.next_obs[:, 0, 0].tolist() == counter_steps.earned[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]


def test_features_are_read_from_info(counter_steps):
    np.testing.assert_allclose(counter_steps.features[:3, 0], [[0, 1, 1], [0.7, 1, 1], [0.7, 1, 1]])


@pytest.mark.parametrize("field", ["latent", "context"])
def test_field_is_resampled_only_at_the_end_of_an_episode(counter_steps, field):
    values = getattr(counter_steps, field)
    changed = (values[1:] != values[:-1]).any((1, 2))
    assert np.flatnonzero(changed).tolist() == [2, 5]


def test_environment_receives_the_context_that_the_policy_sees(counter_steps):
    np.testing.assert_allclose(counter_steps.obs[..., 1], counter_steps.context[..., 0])


def test_only_slots_of_the_trained_policy_are_valid():
    task = build_run_spec(CounterEnv, {}).task
    policy = RandomPolicy(task.actions)
    collector = make_collector(task, 3, 2, None)
    assignment = PolicyAssignment(np.int32([[0], [1], [0]]), np.zeros((3, 1, 1), np.float32))
    active = np.array([True, True, False])
    state = collector.start(policy, np.zeros(3, np.uint32), np.zeros((3, 0), np.float32), assignment, active)
    _, steps = collector.collect(state, policy, np.uint32(0))
    assert steps.policy_index.tolist() == [[0, 1, 0]] * 2
    assert steps.alive.tolist() == [[True, True, False]] * 2
    assert steps.valid.tolist() == [[True, False, False]] * 2


def test_non_terminating_environment_is_truncated_at_max_steps():
    steps = collect_rollouts(build_run_spec(CounterEnv, {"env_args": {"length": 0}, "max_steps": 4}).task)
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [3, 7]
    assert not steps.terminated.any()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("obs", r"CounterEnv returned a NaN or infinite observation 'obs\[1\]' at step 2"),
        ("reward", "infinite reward at step 2"),
        ("feature", "infinite feature 'depth' at step 2"),
        ("missing", "Unknown feature 'depth'"),
        ("size", "'pair' changed size from 2 to 3"),
        ("raises", "failed in step: RuntimeError: simulated step failure"),
    ],
)
def test_python_environment_error_names_its_cause(failure, message):
    overrides = {"env_args": {"failure": failure}, "features": ["depth", "pair"]}
    with pytest.raises(InputError, match=message):
        collect_rollouts(build_run_spec(CounterEnv, overrides).task)


def test_non_finite_feature_in_a_jax_environment_is_named():
    def compute_features(obs, action, info):
        return {"ratio": info["position"] / (obs[0] - obs[0])}

    with pytest.raises(InputError, match="cartpole returned a NaN or infinite feature 'ratio' at step 1"):
        collect_rollouts(build_run_spec("cartpole", {"features": compute_features}).task)


def test_masks_from_info_keep_every_action_legal():
    env_id = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    steps = collect_rollouts(build_run_spec(env_id, {}).task, num_rollouts=4).flatten()
    assert not steps.mask.all()
    assert steps.mask[np.arange(len(steps.mask)), steps.action[:, 0].astype(int)].all()
