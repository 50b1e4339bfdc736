import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

import manyways


@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec|symmetric and normalized)")
@pytest.mark.parametrize(
    "name", ["cartpole", "point", "soccer/rule-based", "farmworld/speed", "racing", "walker2d/both"]
)
def test_single_agent_built_ins_pass_the_gymnasium_checker(name):
    check_env(manyways.make(name), skip_render_check=True)


@pytest.mark.parametrize("name", ["multigoal", "soccer", "farmworld/niche"])
def test_multi_agent_built_ins_pass_the_pettingzoo_checker(name):
    parallel_api_test(manyways.make(name), num_cycles=40)
    parallel_seed_test(lambda: manyways.make(name), num_cycles=10)


def test_multigoal_rewards_ten_agents_at_a_goal_without_favoring_a_slot():
    env = manyways.make("multigoal")
    rewarded_agents = set()
    for seed in range(12):
        env.reset(seed=seed)
        for action in [0] * 8 + [2] * 8 + [1, 0] * 2:
            _, rewards, terminated, *_ = env.step(dict.fromkeys(env.agents, action))
        assert sum(rewards.values()) == 10
        assert all(terminated.values())
        rewarded_agents |= {agent for agent, reward in rewards.items() if reward}
    assert len(rewarded_agents) > 30


def test_parallel_env_renders_an_rgb_frame():
    env = manyways.make("multigoal", render_mode="rgb_array")
    env.reset(seed=0)
    assert env.render().shape == (315, 315, 3)


def test_gymnasium_env_truncates_at_the_time_limit():
    env = manyways.make("cartpole", max_steps=3)
    env.reset(seed=0)
    assert [env.step(step % 2)[3] for step in range(3)] == [False, False, True]
