import jax
import numpy as np
import pytest
from gymnasium import spaces

from manyways import InputError, Sphere
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.core.transition import Transition
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

BOX = spaces.Box(-9, 9, (1,))
IMAGE = spaces.Box(0, 255, (4, 4, 1), np.uint8)
# The flat columns are a: 0, b.map: 1 to 16, b.x: 17, c: 18 and 19.
LAYOUT = ObsLayout.from_space(spaces.Dict(a=BOX, b=spaces.Dict(map=IMAGE, x=BOX), c=spaces.Discrete(2)), "observation")
ACTIONS = ActionLayout.from_space(BOX, "action")
FULL_SPEC = PolicySpec(LAYOUT, ACTIONS, Sphere(), NetworkSettings(width=4, recurrent=True), history=2)
SPEC = FULL_SPEC.with_critic_inputs(["b.map", "c"], {})


def test_columns_are_split_by_nested_keys():
    columns = SPEC.critic_only_columns
    obs = np.arange(20)
    assert columns.remove(obs).tolist() == [0, 17]
    assert columns.select(obs).tolist() == [*range(1, 17), 18, 19]


def test_policy_fits_environments_with_and_without_the_critic_only_keys():
    assert SPEC.describe_incompatibility(LAYOUT, ACTIONS) is None
    assert SPEC.describe_incompatibility(SPEC.obs, ACTIONS) is None
    assert "'a'" in SPEC.describe_incompatibility(LAYOUT.remove_critic_only_keys(["a"]), ACTIONS)


def test_critic_image_is_encoded_after_the_stacked_observation():
    assert SPEC.build_network(1, None, critic=True).images == ((SPEC.stacked_obs.size, IMAGE.shape),)


def test_stacking_a_batch_does_not_change_the_critic_inputs():
    rng = np.random.default_rng(0)
    policy = Policy.initialize(SPEC, rng)
    policy, state = jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32), (policy, policy.init_state((3,))))
    obs, next_obs = rng.random((2, 3, LAYOUT.size), np.float32)
    fields = {"obs": obs, "next_obs": next_obs, "action": obs[:, :1], "context": obs[:, :0], "policy_state": state}
    batch = Transition(**dict.fromkeys(Transition._fields) | fields)

    @jax.jit
    def compute_next_inputs(policy, batch):
        return [
            policy.compute_network_inputs(policy.advance_batch(form)) for form in (batch, policy.stack_batch(batch))
        ]

    np.testing.assert_allclose(*compute_next_inputs(policy, batch), atol=1e-6)


def test_warm_start_cannot_change_what_the_actor_observes():
    with pytest.raises(InputError, match=r"critic_only_keys.*'b\.map' was absent"):
        Policy.initialize(SPEC, None).with_spec(FULL_SPEC)
