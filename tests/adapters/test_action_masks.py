from contextlib import closing
from itertools import islice

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probes import CounterEnv

import manyways
from manyways import InputError
from manyways.adapters.random_episodes import iterate_random_steps
from manyways.builders.run_spec import build_run_spec
from manyways.core.action_layout import ActionLayout

NESTED = spaces.Dict(aim=spaces.Box(0, 1), fire=spaces.Discrete(2), move=spaces.MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), None, [1, 1, 1]),
        (spaces.Discrete(3), (True, False, True), [1, 0, 1]),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), [True, False, True, True], [1, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), [[0, 1], [1, 1, 0]], [0, 1, 1, 1, 0]),
        (spaces.MultiDiscrete([[1], [2]]), ((np.int8([1]),), (np.int8([0, 1]),)), [1, 0, 1]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]), (None, [0, 1]), [1, 1, 0, 1]),
        (NESTED, {"aim": None, "fire": None, "move": ([1, 0], None)}, [1, 1, 1, 0, 1, 1, 1]),
        (NESTED, np.float32([0, 1, 1, 0, 0, 0, 1]), [0, 1, 1, 0, 0, 0, 1]),
    ],
)
def test_mask_form_is_flattened(space, mask, expected):
    assert ActionLayout.from_space(space, "action").flatten_mask(mask).tolist() == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"fire": [0, -np.inf]}, r"action_mask\['fire'\] has the value -inf"),
        ({"move": ([1, 1], [1, 1])}, r"action_mask\['move'\]\[1\] has 2 entries for 3"),
        ({"jump": [1]}, "has the key 'jump'"),
    ],
)
def test_malformed_mask_is_rejected_with_its_key(mask, message):
    with pytest.raises(InputError, match=message):
        ActionLayout.from_space(NESTED, "action").flatten_mask(mask)


class MaskMethodEnv(CounterEnv):
    """Only the parity of the step count is legal."""

    def action_masks(self):
        return np.arange(2) == self.buffer[0] % 2

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class StepInfoMaskEnv(CounterEnv):
    """Has no mask at reset. From then on, only action 1 is legal."""

    def step(self, action):
        assert action or not self.buffer[0]
        return *super().step(action)[:4], {"action_mask": [0, 1]}


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: gymnasium.Wrapper(MaskMethodEnv()),
        lambda: SyncVectorEnv([MaskMethodEnv] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
        StepInfoMaskEnv,
    ],
)
def test_random_policy_takes_only_legal_actions(make_env):
    with closing(build_run_spec(make_env, {}).task.env_factory.open(2)) as envs:
        assert envs.spec.masked
        assert sum(step.is_episode_end for step in islice(iterate_random_steps(envs, 0, {}), 40)) == 10


class NestedMaskGame:
    """A duck-typed parallel environment with no `metadata` or `close`. It records the actions of its last step."""

    agents = possible_agents = ("unit[0]", "unit[1]")

    def observation_space(self, agent):
        return spaces.Box(0, 1)

    def action_space(self, agent):
        return NESTED

    def reset(self, seed=None, options=None):
        info = {"action_mask": np.int8([0, 1, 1, 0, 0, 0, 1])}
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), dict.fromkeys(self.agents, info)

    def step(self, actions):
        self.actions = actions
        observations, infos = self.reset()
        return observations, {}, {}, {}, infos


def test_random_opponent_follows_a_flat_mask_of_a_dict_action():
    game = NestedMaskGame()
    env = manyways.fill_seats(game, "unit[0]", "random")
    env.reset(seed=0)
    for _ in range(10):
        env.step({"unit[0]": None})
        action = game.actions["unit[1]"]
        assert NESTED.contains(action)
        assert (action["fire"], action["move"].tolist()) == (1, [0, 2])


def test_parallel_environment_needs_no_metadata():
    spec = build_run_spec(NestedMaskGame, {"rewards": "shared"}).task.spec
    assert (spec.masked, spec.fps) == (True, 10)
