import jax
import numpy as np
import onnxruntime
import pettingzoo
import pytest
from gymnasium import spaces
from probes import SMALL_PPO, SMALL_SAC, train_iterations

import manyways

MEAN_LIVE_OBSERVATION = (1 + 6 + 9) / 9  # absent slots contain zeros, which would lower it


class StaggeredEnv(pettingzoo.ParallelEnv):
    """Agent a is alive at steps 0-1, b at 0-3, and c at 2-4, when it is truncated. Only `step_count % 3` is legal."""

    possible_agents = ("a", "b", "c")
    metadata = {}  # noqa: RUF012

    def __init__(self, unequal_spaces=False, action_count=3):
        self.unequal_spaces = unequal_spaces
        self.action_count = action_count  # 0 for continuous actions

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        if not self.action_count:
            return spaces.Box(0, 1, (1,))
        return spaces.Discrete(self.action_count + (self.unequal_spaces and agent == "b"))

    def reset(self, seed=None, options=None):
        self.step_count = 0
        self.agents = ["a", "b"]
        return self._observe(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert not self.action_count or set(actions.values()) == {self.step_count % 3}
        self.step_count += 1
        reported = self.agents + ["c"] * (self.step_count == 2)
        terminated = {agent: self.step_count == {"a": 2, "b": 4}.get(agent) for agent in reported}
        truncated = dict.fromkeys(reported, self.step_count == 5)
        self.agents = [agent for agent in reported if not terminated[agent] and not truncated[agent]]
        observations, infos = self._observe(reported)
        return observations, dict.fromkeys(reported, 1), terminated, truncated, infos

    def _observe(self, agents):
        infos = {agent: {} for agent in agents}
        if self.action_count:
            for agent in agents:
                infos[agent]["action_mask"] = np.arange(self.action_space(agent).n) == self.step_count % 3
        return dict.fromkeys(agents, np.float32([self.step_count])), infos


@pytest.fixture(scope="module")
def ppo_trainer():
    return train_iterations(StaggeredEnv, 2, SMALL_PPO | {"quality": 0})


@pytest.fixture(scope="module")
def steps(ppo_trainer):
    return ppo_trainer.collector.collect(ppo_trainer.rollout_state, ppo_trainer.policy, np.uint32(0))[1]


def test_transitions_follow_agents_that_terminate_or_join_late(steps):
    assert steps.valid[:5, :3].T.astype(int).tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0], [0, 0, 1, 1, 1]]
    assert np.argwhere(steps.terminated[:5, :3]).tolist() == [[1, 0], [3, 1]]
    assert np.argwhere(steps.truncated[:5, :3]).tolist() == [[4, 2]]
    assert steps.earned[steps.ended][:1].tolist() == [2]


def test_each_agent_episode_has_its_own_latent(steps):
    assert len(np.unique(steps.latent[:10, :3][steps.valid[:10, :3]], axis=0)) == 6


def test_step_counter_ignores_absent_agents(ppo_trainer):
    assert ppo_trainer.counters.steps == 2 * 16 * 4 * 9


def test_ppo_normalizer_ignores_absent_agents(ppo_trainer):
    assert ppo_trainer.policy.normalizer.mean[0] == pytest.approx(MEAN_LIVE_OBSERVATION)


def test_sac_does_not_learn_from_absent_agents():
    settings = {"quality": 0, "env_args.action_count": 0, "sac.rollout": 5, "sac.gamma": 0, "method": "plain"}
    trainer = train_iterations(StaggeredEnv, 20, SMALL_SAC | settings)
    state = trainer.learner_state
    assert state.policy.normalizer.mean[0] == pytest.approx(MEAN_LIVE_OBSERVATION)
    # Absent slots have observation 0 and reward 0, which would lower the value of the first step.
    batch = state.replay.sample(jax.random.key(0), 64, 1).flatten()._replace(obs=np.zeros((64, 1), np.float32))
    values = trainer.learner.build_lens(state).values(batch, batch.latent)
    assert values["task"].mean() == pytest.approx(1, abs=0.1)


@pytest.fixture(scope="module")
def masked_family():
    settings = SMALL_PPO | {"env_args.action_count": 1000}
    return manyways.train(StaggeredEnv, steps=1000, quality=0, settings=settings, progress=False)


def test_policy_and_export_take_the_only_legal_action(masked_family, tmp_path):
    latent = masked_family.sample(1)[0]
    session = onnxruntime.InferenceSession(manyways.export(masked_family, tmp_path / "bot.onnx", member=latent))
    mask = np.arange(1000) == 777
    obs = np.float32([1])
    inputs = {"obs": obs[None], "mask": mask[None], "noise": np.full((1, 1000), 0.5, np.float32)}
    assert masked_family.act(obs, latent, mask=mask) == 777
    assert session.run(["action"], inputs)[0][0] == 777


def test_mask_without_a_legal_action_is_rejected(masked_family):
    with pytest.raises(manyways.InputError, match="legal"):
        masked_family.act(np.float32([1]), masked_family.sample(1)[0], mask=np.zeros(1000, bool))


def test_agents_with_different_spaces_are_rejected():
    with pytest.raises(manyways.InputError, match="'a' and 'b' have different spaces"):
        manyways.train(StaggeredEnv, env_args={"unequal_spaces": True})


@pytest.fixture(scope="module")
def subset_family():
    return manyways.train(
        StaggeredEnv,
        agents="a,c",
        others=lambda obs: int(obs[0]) % 3,
        env_args={"unequal_spaces": True},
        steps=1,
        quality=0,
        settings=SMALL_PPO,
        progress=False,
    )


def test_only_the_selected_agents_are_trained(subset_family):
    assert subset_family.summary["steps"] == 16 * 4 * 5


def test_fill_seats_exposes_only_the_selected_agents(subset_family):
    env = manyways.fill_seats(StaggeredEnv(), "b", subset_family)
    obs, _ = env.reset(seed=0)
    while env.agents:
        assert list(obs) == ["b"]
        obs, *_ = env.step({"b": int(obs["b"][0]) % 3})
    assert obs["b"] == 4
