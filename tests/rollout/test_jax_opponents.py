import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import LATENTS, collect_rollouts

from manyways import Env, Family, InputError, Outcome, Range, Spec, View
from manyways.adapters.wrappers.jax_opponents import JaxOpponentsWrapper
from manyways.builders.run_spec import build_run_spec
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec


class ActionEchoEnv(Env):
    """Agent i observes i and the step count. The features are all actions. Agent 0 terminates every second step."""

    spec = Spec(
        spaces.Box(0, 10, (2,)),
        spaces.Discrete(4),
        agents=3,
        max_steps=6,
        features=("action_0", "action_1", "action_2"),
        rewards="individual",
    )

    def reset(self, key, context):
        return jnp.float32(0)

    def view(self, step_count):
        return View(jnp.stack([jnp.arange(3.0), jnp.full(3, step_count)], 1), jnp.ones(3, bool))

    def step(self, step_count, action, noise, context):
        terminated = (jnp.arange(3) == 0) & (step_count % 2 == 1)
        return step_count + 1, Outcome(jnp.arange(3.0), terminated, jnp.tile(action.astype(float), (3, 1)))


def make_constant_family(action, observation_space=ActionEchoEnv.spec.observation_space, **spec_fields):
    obs = ObsLayout.from_space(observation_space, "observation")
    actions = ActionLayout.from_space(ActionEchoEnv.spec.action_space, "action")
    spec = PolicySpec(obs, actions, LATENTS, NetworkSettings(width=8), **spec_fields)
    policy = Policy.initialize(spec, np.random.default_rng(0))
    policy.actor.network.head.bias[action] = 100
    return Family(policy, {})


def collect_with_opponents(opponents):
    return collect_rollouts(build_run_spec(JaxOpponentsWrapper(ActionEchoEnv(), "agent_1", opponents), {}).task)


@pytest.fixture(scope="module")
def steps_against_family():
    return collect_with_opponents(make_constant_family(3))


def test_only_the_selected_agent_is_in_the_rollout(steps_against_family):
    assert steps_against_family.valid.shape == (8, 3)
    assert (steps_against_family.obs[..., 0] == 1).all()
    assert (steps_against_family.reward == 1).all()


def test_actions_reach_the_environment_in_agent_order(steps_against_family):
    np.testing.assert_array_equal(steps_against_family.features[..., 1], steps_against_family.action[..., 0])
    assert (steps_against_family.features[..., [0, 2]] == 3).all()


def test_random_opponents_take_every_action():
    assert set(collect_with_opponents("random").features[..., [0, 2]].ravel()) == {0, 1, 2, 3}


def test_opponent_gets_a_new_latent_and_state_only_when_its_episode_ends():
    env = JaxOpponentsWrapper(ActionEchoEnv(), "agent_1", make_constant_family(3, history=2))
    step = jax.jit(env.step)
    rng = np.random.default_rng(0)
    initial_state = state = jax.jit(env.reset)(jax.random.key(0), {})
    for _ in range(2):
        state, _ = step(state, np.int32([0]), rng.random(env.spec.noise, np.float32), {})
    assert (state.latent != initial_state.latent).any(1).tolist() == [True, False]
    assert state.policy_state.values.any(1).tolist() == [False, True]


def test_selecting_every_agent_needs_no_opponents():
    task = build_run_spec(JaxOpponentsWrapper(ActionEchoEnv(), "agent_*", None), {}).task
    assert collect_rollouts(task).obs[0, :3, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("agents", "opponents", "message"),
    [
        ("red_*", "random", r"No agent matches 'red_\*'. The agents are: agent_0, agent_1, agent_2"),
        ("agent_0", None, "selects 1 of 3 agents"),
        ("agent_0", make_constant_family(0, spaces.Box(0, 1, (5,))), "does not fit the environment: the observation"),
        ("agent_0", make_constant_family(0, contexts=(("wind", Range(0, 1)),)), "needs the context 'wind'"),
    ],
    ids=["pattern", "no-opponents", "observation", "context"],
)
def test_invalid_opponent_setup_is_rejected(agents, opponents, message):
    with pytest.raises(InputError, match=message):
        JaxOpponentsWrapper(ActionEchoEnv(), agents, opponents)


def test_built_in_environment_with_random_opponents_stays_jittable():
    task = build_run_spec("soccer", {"agents": "agent_0", "others": "random"}).task
    assert (task.env_factory.is_jittable, task.spec.agents) == (True, 1)
