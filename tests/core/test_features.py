import numpy as np
import pytest
from probes import CounterEnv

from manyways import Ball, InputError
from manyways.builders.run_spec import build_run_spec
from manyways.cli.parsing import parse_features
from manyways.core.features import Feature, parse_feature_expression
from manyways.evaluation.evaluator import Evaluator
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("total(fuel)", Feature("total(fuel)", "total", ("fuel",))),
        (" diet = share( a , b ) ", Feature("diet", "share", ("a", "b"))),
        ("final(-1)", Feature("final(-1)", "final", (-1,))),
        ("steps=duration()", Feature("steps", "duration", ())),
        ("total", None),
        ("reward/forward", None),
    ],
)
def test_feature_expressions_are_parsed(text, expected):
    assert parse_feature_expression(text) == expected


@pytest.mark.parametrize("text", ["total()", "total(a,b)", "share(a)", "share(a,)", "duration(a)"])
def test_a_wrong_number_of_sources_is_rejected(text):
    with pytest.raises(InputError, match="takes"):
        parse_feature_expression(text)


def test_the_command_line_keeps_commas_within_parentheses():
    assert parse_features(["a,diet=share(b,c),3"]) == ["a", "diet=share(b,c)", 3]


def test_two_features_cannot_share_a_label():
    with pytest.raises(InputError, match="Two different features are named 'a'"):
        build_run_spec(CounterEnv, {"features": ["a=total(depth)", "a=final(depth)"]})


class ScoredCounterEnv(CounterEnv):
    """Reports `score` on its last step only."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info | ({"score": 7} if terminated else {})


def test_episode_features_have_their_worked_values():
    # Over three steps, depth is 0, 0.7, 0.7 and obs[0] is 1, 2, 3.
    expected = {"depth": 1.4 / 3, "total(depth)": 1.4, "final(score)": 7, "duration()": 3, "share(depth,0)": 1.4 / 7.4}
    task = build_run_spec(ScoredCounterEnv, {"features": list(expected), "workers": 1}).task
    spec = PolicySpec(task.obs, task.actions, Ball(1), NetworkSettings(width=8))
    with Evaluator(task, Policy.initialize(spec, np.random.default_rng(0))) as evaluator:
        features = evaluator.evaluate_random_policy(2, (0,)).features
    assert task.feature_names == list(expected)
    np.testing.assert_allclose(features, [list(expected.values())] * 2, rtol=1e-6)
