import numpy as np
import pettingzoo.test
import pytest
from gymnasium import spaces
from pettingzoo.classic.tictactoe import tictactoe
from turn_based_games import ScriptedAecGame, ScriptedPgxGame

import manyways
from manyways import InputError
from manyways.adapters.board_rendering import render_board
from manyways.adapters.to_gymnasium import to_standard_api
from manyways.builders.run_spec import build_run_spec
from manyways.pipeline.env_validation import validate_env
from manyways.rollout.collector import make_collector
from manyways.rollout.random_rollouts import iterate_random_rollouts, sample_contexts


def build_task(env, **overrides):
    return build_run_spec(env, overrides).task


def collect_random_steps(task):
    collector = make_collector(task, 16, 10, None)
    return next(iterate_random_rollouts(task, collector, sample_contexts(task, collector)))


def choose_first_legal_move(obs, info):
    return np.argmax(info["action_mask"])


class OneSidedGame(ScriptedAecGame):
    def pass_turn(self):
        super().pass_turn()
        self.agent_selection = "player_0"


class UnmaskedGame(ScriptedAecGame):
    def pass_turn(self):
        super().pass_turn()
        self.infos = {agent: {} for agent in self.agents}


class EliminationGame(ScriptedAecGame):
    """Three players take turns for six moves. player_1 is eliminated at move 2, and gets 1 at every move."""

    removes_ended_agents = True

    def __init__(self):
        super().__init__(player_count=3)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            if self.removes_ended_agents:
                self._skip_agent_selection = "player_2"
                self._was_dead_step(action)
            return
        self.move_index += 1
        self.rewards = dict.fromkeys(self.agents, 1.0)
        self.terminations = {name: self.move_index >= (2 if name == "player_1" else 6) for name in self.agents}
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]

    def pass_turn(self):
        self.agent_selection = "player_0"
        self.infos = {agent: {} for agent in self.agents}


def test_an_eliminated_agent_is_rewarded_until_its_last_turn():
    steps = collect_random_steps(build_task(EliminationGame, rewards="individual"))
    assert steps.reward.sum(0)[:3].tolist() == [6, 4, 6]
    assert steps.valid.sum(0)[:3].tolist() == [3, 1, 2]


def test_an_ended_agent_that_keeps_the_turn_is_an_error():
    class StuckGame(EliminationGame):
        removes_ended_agents = False

    with pytest.raises(InputError, match=r"The turn never passes: 'player_1' .* step\(None\)"):
        collect_random_steps(build_task(StuckGame))


def test_a_game_that_never_passes_the_turn_is_an_error():
    with pytest.raises(InputError, match=r"The turn never passes in .*only one agent moved in each game"):
        validate_env(build_task(OneSidedGame))


def test_an_opponent_that_never_passes_the_turn_is_an_error():
    class EndlessGame(EliminationGame):
        def step(self, action):
            pass

    env = manyways.fill_seats(EndlessGame(), "player_1", lambda obs: 0)
    with pytest.raises(InputError, match=r"The turn never passes .* still with 'player_0'"):
        env.reset(seed=0)


def test_an_illegal_move_in_a_game_without_a_mask_names_the_move_and_the_fix():
    with pytest.raises(InputError, match=r"failed on the move \d of 'player_\d'.*action_mask.*has no mask"):
        collect_random_steps(build_task(UnmaskedGame))


@pytest.mark.parametrize("move", [4, 9, None])
def test_an_opponents_illegal_move_is_an_error(move):
    env = manyways.fill_seats(tictactoe.env(), "player_1", lambda obs: move)
    env.reset(seed=0)
    with pytest.raises(InputError, match=rf"illegal move {move} for 'player_2'.*\[0, 1, 2, 3, 5, 6, 7, 8\]"):
        env.step(4)


def test_a_feature_reads_the_info_from_directly_after_the_move():
    steps = collect_random_steps(build_task(ScriptedAecGame, features=["move"]))
    np.testing.assert_array_equal(steps.features[steps.valid], steps.action[steps.valid])


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda rewards: rewards, "individual"),
        (lambda rewards: rewards[:, [0, 0]], "shared"),
        (lambda rewards: rewards[:, [0, 0]] * np.float32([1, -1]), "zero-sum"),
    ],
    ids=["individual", "shared", "zero-sum"],
)
def test_the_reward_structure_is_inferred_from_whole_games(transform, expected):
    def make_game():
        game = ScriptedAecGame()
        game.scripts = [script._replace(rewards=transform(script.rewards)) for script in game.scripts]
        return game

    assert build_task(make_game).spec.rewards == expected


@pytest.mark.filterwarnings("ignore::UserWarning")  # api_test's advice on names and spaces
@pytest.mark.parametrize("agents", ["player_1", "player_2"])
def test_fill_seats_follows_the_aec_api(agents):
    pettingzoo.test.api_test(manyways.fill_seats(tictactoe.env(), agents, "random"), num_cycles=30)


def test_fill_seats_reports_the_loss_from_the_opponents_move():
    env = manyways.fill_seats(tictactoe.env(), "player_2", lambda obs: np.argmax(obs["action_mask"]))
    env.reset(seed=0)
    for move in (8, 7):
        assert env.last()[1:3] == (0, False)
        env.step(move)
    assert env.last()[1:3] == (-1, True)
    env.step(None)
    assert not env.agents


@pytest.fixture(scope="module")
def pgx_task():
    return build_task(ScriptedPgxGame, rewards="individual")


def test_a_pgx_game_is_compiled_and_masked(pgx_task):
    assert pgx_task.env_factory.is_jittable
    assert (pgx_task.spec.turn_based, pgx_task.spec.masked) == (True, True)
    assert pgx_task.spec.action_space == spaces.Discrete(3)


def test_a_pgx_game_has_the_same_rewards_through_the_aec_api(pgx_task):
    env = to_standard_api(pgx_task, None)
    env.reset(seed=3)
    script = ScriptedAecGame().scripts[int(env.last()[0][0])]
    returns = dict.fromkeys(env.agents, 0)
    actions = []
    for agent in env.agent_iter():
        obs, reward, terminated, _, info = env.last()
        returns[agent] += reward
        actions += [] if terminated else [choose_first_legal_move(obs, info)]
        env.step(None if terminated else actions[-1])
    assert len(actions) == script.length
    assert list(returns.values()) == ((1 + np.array(actions)) @ script.rewards[: script.length]).tolist()


def test_a_board_shows_each_sides_pieces_in_their_cells():
    planes = np.zeros((2, 3, 2))
    planes[0, 1, 0] = planes[1, 2, 1] = 1
    image = render_board(planes)
    cell = image.shape[0] // 2
    colors = image[cell // 2 :: cell, cell // 5 :: cell].astype(int)
    blueness = colors[..., 2] - colors[..., 0]
    assert (blueness > 100).tolist() == [[False, True, False], [False, False, False]]
    assert (blueness < -100).tolist() == [[False, False, False], [False, False, True]]
