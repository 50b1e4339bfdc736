import json
import shutil

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from probes import SMALL_PPO
from typer.testing import CliRunner
from untrained_families import make_family

import manyways
from manyways import Family
from manyways.api.env_overrides import build_task_with_overrides
from manyways.builders.teams import TeamOpponents
from manyways.cli import app
from manyways.cli.teams import parse_teams
from manyways.storage.headers import CheckpointHeader
from manyways.storage.serialization import load_arrays

TEAMS = {"leader": "leader", "followers": "follower_*"}
SETTINGS = SMALL_PPO | {"ppo.envs": 4, "ppo.epochs": 1, "network.width": 8, "method": "plain", "quality": 0}
STEPS = 3200


class FollowTheLeaderEnv(pettingzoo.ParallelEnv):
    """The leader's reward is 1 for action 3. A follower gets the leader's reward for action 1, and 0.35 for action 0.

    A random leader gets 0.25, so the followers' mean return can exceed 0.35 only with a trained leader.
    """

    possible_agents = ("leader", "follower_0", "follower_1")

    def __init__(self):
        self.metadata = {"rewards": "individual"}

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1 if agent == "leader" else 2,))

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "leader" else 2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        leader_reward = float(actions["leader"] == 3)
        rewards = {agent: leader_reward if agent == "leader" or actions[agent] else 0.35 for agent in self.agents}
        flags = dict.fromkeys(self.agents, True), dict.fromkeys(self.agents, False)
        self.agents = []
        return self._observe(), rewards, *flags, {agent: {} for agent in rewards}

    def _observe(self):
        return {agent: np.zeros(1 if agent == "leader" else 2, np.float32) for agent in self.possible_agents}


def train_teams(teams=TEAMS, **arguments):
    return manyways.train_teams(FollowTheLeaderEnv, teams, settings=SETTINGS, progress=False, **arguments)


def get_greedy_action(family):
    return family.act(np.zeros(family.policy.spec.obs.size), family.sample(1, 0)[0], deterministic=True)


@pytest.fixture(scope="module")
def teams_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teams") / "run"
    train_teams(steps=STEPS, out=directory)
    return directory


def test_a_team_trains_against_the_others_current_weights(teams_run):
    assert get_greedy_action(manyways.load(teams_run / "leader")) == 3
    assert manyways.load(teams_run / "followers").summary["mean_return"] > 0.5


def test_followers_of_a_random_leader_keep_a_low_return():
    arguments = {"agents": "follower_*", "others": "random", "settings": SETTINGS, "progress": False}
    assert manyways.train(FollowTheLeaderEnv, steps=STEPS, **arguments).summary["mean_return"] < 0.45


def test_each_teams_checkpoint_holds_its_pool(teams_run):
    arrays, _ = load_arrays(teams_run / "leader/checkpoint.safetensors", CheckpointHeader)
    assert arrays["pool.iterations"][:3].tolist() == [16, 32, 0]


def test_the_command_line_resumes_all_teams(teams_run, tmp_path):
    directory = shutil.copytree(teams_run, tmp_path / "moved")
    env = f"{__name__}:FollowTheLeaderEnv"
    arguments = ["train", "--resume", str(directory), "--env", env, "--steps", str(STEPS + 160), "--json"]
    teams = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)["teams"]
    assert {name: team["steps"] for name, team in teams.items()} == dict.fromkeys(TEAMS, STEPS + 160)


@pytest.mark.parametrize("subdirectory", ["", "leader"])
def test_resume_names_the_call_that_resumes_teams(teams_run, subdirectory):
    with pytest.raises(manyways.InputError, match=r"resume together.*resume_teams\('.*run'\)"):
        manyways.resume(teams_run / subdirectory, env=FollowTheLeaderEnv)


def test_a_directory_with_teams_is_not_overwritten(teams_run):
    with pytest.raises(manyways.InputError, match="already contains a run"):
        train_teams({"a": "leader", "b": "follower_*"}, steps=STEPS, out=teams_run)


def test_a_stored_team_plays_against_the_teams_beside_it(teams_run, tmp_path):
    family = manyways.load(shutil.copytree(teams_run, tmp_path / "moved") / "followers")
    env = build_task_with_overrides(family, {"env": FollowTheLeaderEnv}, "eval").env_factory.open(32)
    view = env.reset(np.arange(32), np.arange(32), {})
    assert env.step(np.ones((32, 2), int), view.alive).outcome.reward.mean() > 0.8  # 0.25 against a random leader


def test_a_team_without_the_others_asks_for_opponents(teams_run, tmp_path):
    family = manyways.load(shutil.copytree(teams_run / "followers", tmp_path / "followers"))
    with pytest.raises(manyways.InputError, match=r"against the team 'leader'.*--others"):
        build_task_with_overrides(family, {"env": FollowTheLeaderEnv}, "eval")


@pytest.mark.parametrize(
    ("teams", "message"),
    [
        ({"a": "leader,follower_0", "b": "follower_*"}, "'a'.* and 'b'.* overlap: both match 'follower_0'"),
        ({"a": "*", "b": "*"}, "overlap"),
        (TEAMS | {"c": "ghost_*"}, "The team 'c' is empty.*The agents are: leader"),
        (TEAMS | {"c": " "}, "The team 'c' is empty"),
        ({"a": "leader", "b": "follower_0"}, "No team matches follower_1"),
        ({"a": "*"}, "at least 2"),
        ({"../a": "leader", "b": "follower_*"}, "name must be"),
        ({"a": "leader", "A": "follower_*"}, "more than case"),
    ],
)
def test_invalid_teams_are_refused_before_anything_is_written(teams, message, tmp_path):
    with pytest.raises(manyways.InputError, match=message):
        train_teams(teams, out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("texts", "message"), [(["a"], "NAME=PATTERN"), (["a=x", "a=y"], "twice")])
def test_invalid_team_options_are_refused(texts, message):
    with pytest.raises(manyways.InputError, match=message):
        parse_teams(texts)


@pytest.mark.parametrize(("rewards", "expect_one_latent"), [("shared", True), ("individual", False)])
def test_opposing_teammates_share_a_snapshot_and_with_a_shared_reward_a_latent(rewards, expect_one_latent):
    current, past = (Family(make_family("narrow").policy, {"rewards": rewards}) for _ in range(2))
    opponents = TeamOpponents(TEAMS)
    opponents.check_agents(FollowTheLeaderEnv.possible_agents)
    opponents.families["followers"] = current
    opponents.snapshots["followers"] = [past]
    opponents.snapshot_fraction = 0.25
    pairs = [[opponents.sample_opponent(f"follower_{index}", seed) for index in range(2)] for seed in range(1500)]
    assert all(first[0] is second[0] for first, second in pairs)
    assert {np.array_equal(first[1], second[1]) for first, second in pairs} == {expect_one_latent}
    assert np.mean([first[0] is past for first, _ in pairs]) == pytest.approx(0.25, abs=0.04)
