import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from manyways import Env, Finite, InputError, Outcome, Range, Spec, View
from manyways.builders.run_spec import build_run_spec
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.tournament import run_round_robin
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

ROCK, PAPER, SCISSORS = range(3)


class RockPaperScissors(Env):
    spec = Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(3), agents=2, max_steps=1, rewards="zero-sum")

    def reset(self, key, context):
        return jnp.zeros((2, 1))

    def view(self, state):
        return View(state, jnp.ones(2, bool))

    def step(self, state, action, noise, context):
        reward = jnp.array([0.0, 1, -1])[(action - action[::-1]) % 3]
        return state, Outcome(reward, jnp.ones(2, bool), jnp.zeros((2, 0)))


def make_constant_policy(task, *actions, contexts=()):
    """Return a policy whose member i always takes `actions[i]`."""
    network = NetworkSettings(width=4, member_heads=True)
    spec = PolicySpec(task.obs, task.actions, Finite(len(actions)), network, contexts=contexts)
    policy = Policy.initialize(spec, np.random.default_rng(0))
    logits = 50 * np.eye(3, dtype=np.float32)[actions, :]
    return eqx.tree_at(lambda tree: tree.actor.network.head.bias, policy, logits.ravel())


def test_family_with_a_best_response_to_every_opponent_wins():
    task = build_run_spec(RockPaperScissors(), {}).task
    member_actions = [(ROCK, PAPER, SCISSORS), (ROCK, ROCK), (PAPER, PAPER)]
    policies = [make_constant_policy(task, *actions) for actions in member_actions]
    result = run_round_robin(Evaluator(task, *policies), games=10, latents=6, seed=0)
    # The first family beats a single-action family whether it selects its latent first or second.
    assert result.one_way == [[0, 1, 1], [-1, 0, -1], [-1, 1, 0]]
    assert result.totals == [1, -1, 0]


class ContextualRockPaperScissors(RockPaperScissors):
    spec = dataclasses.replace(RockPaperScissors.spec, contexts={"wind": Range(0, 1), "rain": Range(2, 2)})


def test_families_that_observe_different_contexts_play_each_other():
    task = build_run_spec(ContextualRockPaperScissors(), {}).task
    rock = make_constant_policy(task, ROCK, ROCK, contexts=(("wind", Range(0, 1)),))
    paper = make_constant_policy(task, PAPER, PAPER, contexts=(("rain", Range(1, 3)), ("wind", Range(0, 1))))
    assert run_round_robin(Evaluator(task, rock, paper), games=10, latents=2, seed=0).totals == [-1, 1]


def test_a_context_that_the_environment_lacks_is_named():
    task = build_run_spec(RockPaperScissors(), {}).task
    with pytest.raises(InputError, match=r"observes the context 'wind'.*--context wind=VALUE"):
        Evaluator(task, make_constant_policy(task, ROCK, ROCK, contexts=(("wind", Range(0, 1)),)))
