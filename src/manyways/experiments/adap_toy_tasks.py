"""ADAP's MultiGoal and CartPole experiments."""

import numpy as np

from manyways.api import adapt, evaluate
from manyways.core.transition import PolicyAssignment
from manyways.experiments.experiment import (
    MEASUREMENT_SEED,
    RETURN,
    Claim,
    Experiment,
    Row,
    Table,
    make_evaluator,
    make_variants,
    measure_each,
)
from manyways.latent_search.search import Strategy
from manyways.policy.family import Family

GOALS = "Goals"
LEFT = "Left"
RIGHT = "Right"
LEFT_ALGORITHM_2 = "Left, Algorithm 2"
RIGHT_ALGORITHM_2 = "Right, Algorithm 2"
_PAPER_SETTINGS_RUN = "ADAP, the paper's settings"
_SMALL_SAMPLE_RUN = "m = 2, n = 4"

_POPULATION_COUNT = 100
_EPISODES_PER_POPULATION = 10
_GOAL_COUNT = 4
_MIN_GOAL_FRACTION = 0.1
_MIN_CART_OFFSET = 0.3


def measure_goal_coverage(family: Family) -> Row:
    with make_evaluator(family) as evaluator:
        populations = evaluator.sample_population(_POPULATION_COUNT, MEASUREMENT_SEED)
        assignments = PolicyAssignment.concatenate([populations] * _EPISODES_PER_POPULATION)
        episodes = evaluator.run_episodes(assignments, _POPULATION_COUNT * _EPISODES_PER_POPULATION, MEASUREMENT_SEED)
    # The last features are the goal indicators. The shape is [episodes, latents, goals].
    reached = episodes.features[..., -_GOAL_COUNT:].reshape(_EPISODES_PER_POPULATION, -1, _GOAL_COUNT) > 0
    # Leave-one-out majority vote over each latent's episodes. An episode that reaches no goal counts as incorrect.
    predicted_goals = (reached.sum(0) - reached).argmax(-1)
    return {
        RETURN: episodes.returns.mean(),
        GOALS: (reached.mean((0, 1)) >= _MIN_GOAL_FRACTION).sum(),
        "Predicted, %": 100 * np.take_along_axis(reached, predicted_goals[..., None], -1).mean(),
    }


def measure_cart_positions(family: Family) -> Row:
    def find_mean_position(side: str, budget: int, strategy: Strategy) -> float:
        adaptation = adapt(family, env=f"cartpole/{side}", budget=budget, strategy=strategy, episodes=64)
        return adaptation.winner.features["position"]

    return {
        RETURN: evaluate(family, latents=64, episodes=16).mean_return,
        LEFT: find_mean_position("left", budget=30, strategy="gaussian-process"),
        RIGHT: find_mean_position("right", budget=30, strategy="gaussian-process"),
        LEFT_ALGORITHM_2: find_mean_position("left", budget=120, strategy="evolution"),
        RIGHT_ALGORITHM_2: find_mean_position("right", budget=120, strategy="evolution"),
    }


def get_position_range(row: Row) -> float:
    return row[RIGHT] - row[LEFT]


def _adap_uses_all_goals(table: Table) -> bool:
    return table["ADAP"][GOALS] == _GOAL_COUNT


def _paper_settings_use_all_goals(table: Table) -> bool:
    return table[_PAPER_SETTINGS_RUN][GOALS] == _GOAL_COUNT


def _plain_uses_at_most_two_goals(table: Table) -> bool:
    return table["plain"][GOALS] <= 2


def _search_finds_both_sides(table: Table) -> bool:
    return table["ADAP"][LEFT] < -_MIN_CART_OFFSET and table["ADAP"][RIGHT] > _MIN_CART_OFFSET


def _adap_doubles_plain_range(table: Table) -> bool:
    return get_position_range(table["ADAP"]) > 2 * get_position_range(table["plain"])


def _small_samples_exceed_plain_range(table: Table) -> bool:
    return get_position_range(table[_SMALL_SAMPLE_RUN]) > get_position_range(table["plain"])


EXPERIMENTS = {
    "multigoal": Experiment(
        question="Does a population use all four goals, and does a latent predict which?",
        protocol="1,000 held-out episodes with independent latents; the maximum return is 0.89. A goal counts if 10% "
        "of the agent episodes end there. An agent episode's goal is predicted from the other episodes of its latent.",
        runs=make_variants(
            {"env": "multigoal"},
            {
                "ADAP": {},
                "ADAP, concatenation": {"network.kind": "concatenation"},
                _PAPER_SETTINGS_RUN: {"env": "paper/multigoal"},
                "plain": {"method": "plain"},
            },
        ),
        measure=measure_each(measure_goal_coverage),
        claims=(
            Claim("ADAP", "ADAP uses all four goals", _adap_uses_all_goals),
            Claim("ADAP", "So it does at the paper's settings", _paper_settings_use_all_goals),
            Claim("ADAP", "Plain PPO uses at most two", _plain_uses_at_most_two_goals),
        ),
    ),
    "cartpole": Experiment(
        question="Can a search find members that go left and right, although training rewarded only balance?",
        protocol="The paper's settings; the maximum return is 200. Left and Right are the best latent's mean position "
        "over 64 held-out episodes, after 30 episodes of the default search or 120 of Algorithm 2. m and n are the "
        "numbers of latents and states that ADAP samples, 10 and 30 by default.",
        runs=make_variants(
            {"env": "paper/cartpole"},
            {
                "ADAP": {},
                "m = 4, n = 8": {"adap.sampled_latents": 4, "adap.sampled_states": 8},
                _SMALL_SAMPLE_RUN: {"adap.sampled_latents": 2, "adap.sampled_states": 4},
                "plain": {"method": "plain"},
            },
        ),
        measure=measure_each(measure_cart_positions),
        claims=(
            Claim("ADAP", "Search finds both sides", _search_finds_both_sides),
            Claim("ADAP", "ADAP spans twice plain's distance", _adap_doubles_plain_range),
            Claim("ADAP", "Small m and n still beat plain", _small_samples_exceed_plain_range),
        ),
    ),
}
