import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from probes import LATENTS, SMALL_PPO, SMALL_SAC, CounterEnv, DelayedCueEnv, collect_rollouts

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.core.transition import PolicyInputs
from manyways.policy.frame_stack import FrameStack
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec
from manyways.policy.random_policy import WarmupPolicy

IMAGE = spaces.Box(0, 255, (4, 4, 1), np.uint8)
VECTOR = spaces.Box(-5, 5, (3,))
OBSERVATION_SPACES = {"vector": VECTOR, "image": IMAGE, "mixed": spaces.Tuple([IMAGE, VECTOR, IMAGE])}


@pytest.fixture(scope="module")
def counter_rollout():
    task = build_run_spec(CounterEnv, {}).task
    spec = PolicySpec(task.obs, task.actions, LATENTS, NetworkSettings(width=8), history=3)
    return Policy.initialize(spec, np.random.default_rng(0)), collect_rollouts(task, history=3)


def test_stack_holds_previous_actions_and_observation_differences(counter_rollout):
    policy, steps = counter_rollout
    stacked = policy.stack_batch(steps)
    first_action, second_action = np.eye(2)[steps.action[:2, 0, 0].astype(int)].tolist()
    assert stacked.obs[2, 0].tolist() == [2, 1, *second_action, -1, 0, *first_action, -1, 0]


def test_stack_is_empty_at_the_start_of_each_episode(counter_rollout):
    policy, steps = counter_rollout
    stacked = policy.stack_batch(steps)
    assert stacked.obs[0, 0].tolist() == stacked.obs[3, 0].tolist() == [0, 1] + [0] * 8


def test_final_observation_of_an_episode_keeps_its_history(counter_rollout):
    policy, steps = counter_rollout
    _, second_action, third_action = np.eye(2)[steps.action[:3, 0, 0].astype(int)].tolist()
    assert steps.terminated[2, 0]
    assert policy.stack_batch(steps).next_obs[2, 0].tolist() == [3, 1, *third_action, -1, 0, *second_action, -1, 0]


def test_warmup_policy_records_the_executed_action(counter_rollout):
    policy, _ = counter_rollout
    policy = jax.tree.map(np.copy, policy)
    policy.actor.network.head.bias[:] = [100, 0]  # the policy itself always selects action 0
    inputs = PolicyInputs(np.zeros((16, 2), np.float32), np.zeros((16, 3), np.float32), np.zeros((16, 0)), None)
    noise = np.random.default_rng(0).random((16, policy.noise_size), np.float32)
    act = jax.jit(WarmupPolicy.act)
    action, _, state = act(WarmupPolicy(policy, np.bool_(True)), inputs, policy.init_state((16,)), noise)
    assert action.any()
    np.testing.assert_array_equal(state.values[:, 2], action[:, 0])


def iterate_steps(space):
    """Yield the frame stack, and the observation, state and memory vector at each of five random steps."""
    actions = ActionLayout.from_space(spaces.Box(-1, 1, (2,)), "action")
    frame_stack = FrameStack(ObsLayout.from_space(space, "observation"), actions, 3)
    rng = np.random.default_rng(0)
    space.seed(0)
    state = frame_stack.init_state(())
    memory = None
    for _ in range(5):
        obs = frame_stack.obs.flatten(space.sample())
        yield frame_stack, obs, state, memory
        action = rng.uniform(-2, 2, 2).astype(np.float32)
        state = frame_stack.advance_state(obs, state, action)
        memory = frame_stack.update_memory(frame_stack.stack_memory(obs, memory), action)


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_state_and_exported_memory_give_the_same_stack(name):
    for frame_stack, obs, state, memory in iterate_steps(OBSERVATION_SPACES[name]):
        np.testing.assert_array_equal(frame_stack.stack(obs, state), frame_stack.stack_memory(obs, memory))


@pytest.mark.parametrize(("name", "pixel_count"), [("image", 2 * 16), ("mixed", 2 * 32)])
def test_stacked_pixels_stay_uint8(name, pixel_count):
    for _, _, state, _ in iterate_steps(OBSERVATION_SPACES[name]):
        assert (state.pixels.dtype, state.pixels.shape) == (np.uint8, (pixel_count,))


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_split_stacked_inverts_stack(name):
    for frame_stack, obs, state, _ in iterate_steps(OBSERVATION_SPACES[name]):
        jax.tree.map(
            lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True),
            frame_stack.split_stacked(frame_stack.stack(obs, state)),
            (obs, state),
        )


def train_on_delayed_cue(settings, steps, history):
    arguments = {"method": "plain", "quality": 0, "progress": False}
    return manyways.train(DelayedCueEnv(), steps=steps, history=history, settings=settings, **arguments)


@pytest.fixture(scope="module", params=[(SMALL_PPO, 20_000), (SMALL_SAC, 6000)], ids=["ppo", "sac"])
def cue_family(request):
    return train_on_delayed_cue(*request.param, history=3)


def test_delayed_cue_is_learned_with_history(cue_family):
    assert cue_family.summary["mean_return"] > 0.6


def test_delayed_cue_is_not_learned_without_history():
    assert abs(train_on_delayed_cue(SMALL_PPO, 20_000, history=1).summary["mean_return"]) < 0.3


def test_stateless_act_is_rejected_for_a_family_with_history(cue_family):
    with pytest.raises(manyways.InputError, match=r"family\.agent"):
        cue_family.act([1], cue_family.sample(1, 0)[0])


def test_loaded_agent_and_onnx_export_both_recall_the_cue(cue_family, tmp_path):
    latent = cue_family.sample(1, 0)
    session = onnxruntime.InferenceSession(manyways.export(cue_family, tmp_path / "policy.onnx"))
    agent = manyways.load(cue_family.save(tmp_path / "family.safetensors")).agent(latent[0])
    for cue in (-1, 1):
        agent.reset()
        memory = np.zeros((1, cue_family.policy.spec.frame_stack.memory_size), np.float32)
        for obs in (cue, 0, 0):
            inputs = {"obs": np.float32([[obs]]), "latent": latent, "noise": np.float32([[0.5, 0.5]]), "memory": memory}
            exported_action, memory = session.run(["greedy_action", "greedy_next_memory"], inputs)
            np.testing.assert_allclose(exported_action[0], agent.act([obs], deterministic=True), atol=1e-5)
        assert cue * exported_action.item() > 0.5
