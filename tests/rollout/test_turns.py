"""The bookkeeping of turn-based games, against a reference that plays one game at a time."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import LATENTS
from turn_based_games import MOVE_COUNT, ScriptedAecGame, ScriptedPgxGame, get_move_feature, sample_scripts

from manyways.adapters.from_pgx import PgxAdapter
from manyways.adapters.jax_to_host import JaxToHostAdapter
from manyways.adapters.wrappers.jax_opponents import JaxOpponentsWrapper
from manyways.builders.run_spec import build_run_spec
from manyways.core.transition import PolicyAssignment
from manyways.rollout.host_collector import HostCollector
from manyways.rollout.jax_collector import JaxCollector

NUM_ENVS = 3
NUM_ROWS = 4  # shorter than a game, so that steps are pending at most rollout boundaries
NUM_ROLLOUTS = 25
TIME_LIMIT = 7


class CountingPolicy(eqx.Module):
    """Its state counts its moves in the episode. It plays the first legal action from that count on."""

    weight: np.ndarray = eqx.field(default_factory=lambda: np.zeros(1, np.float32))
    noise_size = 1

    def init_state(self, batch_shape):
        return np.zeros(batch_shape, np.int32)

    def act(self, inputs, policy_state, noise):
        distance = (jnp.arange(MOVE_COUNT)[None] - policy_state[:, None]) % MOVE_COUNT
        action = jnp.where(inputs.mask, distance, MOVE_COUNT).argmin(1).astype(jnp.float32)
        return action[:, None], -inputs.obs[:, 1], policy_state + 1


class Step(NamedTuple):
    obs: list
    action: int
    log_prob: float
    policy_state: int
    episode_step: int
    feature: float
    reward: float = 0
    earned: float = 0
    next_obs: list = ()
    terminated: bool = False
    truncated: bool = False


def play_reference_game(script_index, player_count, time_limit):
    """Return each player's steps, and each player's return."""
    script = sample_scripts(player_count)[script_index]
    length = min(script.length, time_limit)
    players = script.players[:length].tolist()
    actions = []
    for move_index, player in enumerate(players):
        action = players[:move_index].count(player) % MOVE_COUNT
        actions.append((action + 1) % MOVE_COUNT if action == script.illegal_actions[move_index] else action)
    rewards = script.rewards[:length] * (1 + np.array(actions))[:, None]

    steps = [[] for _ in range(player_count)]
    for move_index, player in enumerate(players):
        later_turns = [index for index in range(move_index + 1, length) if players[index] == player]
        end_index = later_turns[0] if later_turns else length
        own_count = len(steps[player])
        step = Step(
            obs=[script_index, move_index, player],
            action=actions[move_index],
            log_prob=-move_index,
            policy_state=own_count,
            episode_step=own_count,
            feature=actions[move_index],
            reward=rewards[move_index if own_count else 0 : end_index, player].sum(),
            earned=rewards[:end_index, player].sum(),
            next_obs=[script_index, end_index, player],
            terminated=not later_turns and length == script.length,
            truncated=not later_turns and length < script.length,
        )
        steps[player].append(step)
    return steps, rewards.sum(0)


def collect_rollouts(task, collector, num_rollouts=NUM_ROLLOUTS):
    assignment = PolicyAssignment.from_latents(np.zeros((NUM_ENVS, task.spec.agents, LATENTS.size), np.float32))
    seeds = np.arange(NUM_ENVS, dtype=np.uint32)
    contexts = np.zeros((NUM_ENVS, 0), np.float32)
    state = collector.start(CountingPolicy(), seeds, contexts, assignment, np.ones(NUM_ENVS, bool))
    rollouts = []
    for seed in range(num_rollouts):
        state, rollout = collector.collect(state, CountingPolicy(), np.uint32(seed))
        rollouts.append(jax.device_get(rollout))
    return rollouts


def list_slot_steps(rollouts, slot):
    return [
        Step(
            rollout.obs[time, slot].tolist(),
            rollout.action[time, slot, 0],
            rollout.log_prob[time, slot],
            rollout.policy_state[time, slot],
            rollout.episode_step[time, slot],
            rollout.features[time, slot, 0],
            rollout.reward[time, slot],
            rollout.earned[time, slot],
            rollout.next_obs[time, slot].tolist(),
            rollout.terminated[time, slot],
            rollout.truncated[time, slot],
        )
        for rollout in rollouts
        for time in np.flatnonzero(rollout.valid[:, slot])
    ]


class Recording(NamedTuple):
    task: object
    rollouts: list
    script_indices: list  # of each environment's games, the last of which is unfinished


class PausingJaxToHostAdapter(JaxToHostAdapter):
    """Only this test runs a JAX game in the host collector, which needs inactive instances to keep their state."""

    def step(self, action, active):
        previous_states = list(self._states)
        result = super().step(action, active)
        for env_index in np.flatnonzero(~active.any(1)):
            self._states[env_index] = previous_states[env_index]
        return result


def record_games(env, **overrides):
    task = build_run_spec(env, {"features": get_move_feature, **overrides}).task
    jax_env = task.env_factory.jax_env
    if not jax_env:  # the recording reads the instances, so they must be in this process
        task = build_run_spec(env, {"features": get_move_feature, "workers": 1, **overrides}).task
    envs = PausingJaxToHostAdapter(jax_env, task.spec, NUM_ENVS) if jax_env else task.env_factory.open(NUM_ENVS)
    script_indices = [[] for _ in range(NUM_ENVS)]
    reset_envs = envs.reset

    def reset_and_record(env_indices, seeds, context):
        view = reset_envs(env_indices, seeds, context)
        for env_index, obs in zip(env_indices, view.obs, strict=True):
            script_index = obs[0, 0] if jax_env else envs.envs[env_index].unwrapped.script_index
            script_indices[env_index].append(int(script_index))
        return view

    envs.reset = reset_and_record
    return Recording(task, collect_rollouts(task, HostCollector(task, envs, NUM_ROWS, LATENTS)), script_indices)


def assert_equals_reference(recording, player_count, time_limit, players):
    """Every finished game's steps are there, in order, followed by the first steps of the unfinished one."""
    for env_index, script_indices in enumerate(recording.script_indices):
        games = [play_reference_game(index, player_count, time_limit)[0] for index in script_indices]
        assert len(games) > 10
        for agent_index, player in enumerate(players):
            actual = list_slot_steps(recording.rollouts, env_index * len(players) + agent_index)
            expected = [step for game in games for step in game[player]]
            assert len(actual) >= len(expected) - len(games[-1][player])
            assert actual == expected[: len(actual)]


@pytest.fixture(scope="module", params=[("aec", 2), ("aec", 3), ("pgx", 3)], ids=str)
def recording(request):
    kind, player_count = request.param
    game_class = ScriptedAecGame if kind == "aec" else ScriptedPgxGame
    return record_games(game_class, env_args={"player_count": player_count}, max_steps=TIME_LIMIT)


def test_each_agents_steps_equal_those_of_the_reference(recording):
    player_count = recording.task.spec.agents
    assert_equals_reference(recording, player_count, TIME_LIMIT, range(player_count))


def test_a_continuing_step_is_followed_by_the_next_step_of_its_episode(recording):
    for rollout in recording.rollouts:
        assert rollout.valid.shape[0] == NUM_ROWS
        continues = (rollout.valid & ~rollout.ended)[:-1]
        assert rollout.valid[1:][continues].all()
        np.testing.assert_array_equal(rollout.obs[1:][continues], rollout.next_obs[:-1][continues])


def test_padding_before_a_continued_episode_does_not_mark_an_episode_start(recording):
    padded_count = 0
    for rollout in recording.rollouts:
        for valid, episode_step in zip(rollout.valid.T, rollout.episode_step.T, strict=True):
            first_row = valid.argmax()
            if first_row and episode_step[first_row]:
                padded_count += 1
                assert episode_step[:first_row].all()
    assert padded_count


def test_the_last_step_has_the_best_return_of_the_other_agents(recording):
    player_count = recording.task.spec.agents
    for rollout in recording.rollouts:
        ended = rollout.ended
        for (script_index, _, player), actual in zip(rollout.obs[ended], rollout.opponent_return[ended], strict=True):
            _, returns = play_reference_game(int(script_index), player_count, TIME_LIMIT)
            assert actual == np.delete(returns, int(player)).max()


@pytest.mark.parametrize("recording", [("pgx", 3)], indirect=True, ids=str)
def test_jax_and_host_collectors_return_equal_steps(recording):
    task = recording.task
    rollouts = collect_rollouts(task, JaxCollector(task, task.env_factory.jax_env, NUM_ENVS, NUM_ROWS, LATENTS))
    for slot in range(NUM_ENVS * task.spec.agents):
        assert list_slot_steps(rollouts, slot) == list_slot_steps(recording.rollouts, slot)


def test_one_episode_has_the_whole_return_even_of_an_agent_that_never_moves():
    task = build_run_spec(ScriptedAecGame, {"env_args": {"player_count": 3}}).task
    envs = task.env_factory.open(NUM_ENVS)
    for env in envs.envs:
        env.scripts = [script._replace(players=script.players % 2) for script in env.scripts]
    (rollout,) = collect_rollouts(task, HostCollector(task, envs, 10, None), num_rollouts=1)
    expected = [env._cumulative_rewards["player_2"] for env in envs.envs]
    assert any(expected)
    assert rollout.reward.sum(0)[2::3].tolist() == expected
    assert not rollout.valid[:, 2::3].any()


class CountingBot:
    """`CountingPolicy` as a function for `others`."""

    def __call__(self, obs, info):
        script_index, move_index, player = obs.astype(int)
        own_count = (sample_scripts(3)[script_index].players[:move_index] == player).sum()
        return next(index % MOVE_COUNT for index in range(own_count, 99) if info["action_mask"][index % MOVE_COUNT])


@pytest.mark.parametrize(("agents", "players"), [("player_1", [1]), ("player_0,player_2", [0, 2])])
def test_steps_against_python_opponents_equal_those_of_the_reference(agents, players):
    recording = record_games(ScriptedAecGame, env_args={"player_count": 3}, agents=agents, others=CountingBot())
    assert_equals_reference(recording, 3, np.inf, players)


def test_steps_against_compiled_opponents_equal_those_of_the_reference():
    env = JaxOpponentsWrapper(PgxAdapter(ScriptedPgxGame(3)), "agent_1", "random")
    env._policy = CountingPolicy()
    assert_equals_reference(record_games(env), 3, np.inf, [1])
