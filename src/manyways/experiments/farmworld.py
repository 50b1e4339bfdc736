"""Farmworld experiments: niche specialization, adaptation to ablated farms, and styles from chosen features."""

import math

import numpy as np
from scipy.special import entr

from manyways.api import adapt, evaluate
from manyways.core.transition import PolicyAssignment
from manyways.evaluation.evaluator import Evaluator
from manyways.experiments.experiment import (
    MEASUREMENT_SEED,
    RETURN,
    SECONDS,
    Claim,
    Experiment,
    Families,
    Row,
    Table,
    make_evaluator,
    make_variants,
    measure_each,
)
from manyways.latent_search.search import Strategy
from manyways.policy.family import Family

SPECIALIZATION = "Specialisation"
_CONCATENATION_RUN = "ADAP, concatenation"

_EPISODE_COUNT = 1000
_ABLATIONS = ("far-corner", "wall-barrier", "speed", "patience", "poison-chickens")
_ABLATION_BASELINES = ("DIAYN*", "plain")
_MIN_FARMS_WON = 4


def measure_specialization(family: Family) -> Row:
    with make_evaluator(family) as evaluator:
        population = evaluator.sample_population(_EPISODE_COUNT, MEASUREMENT_SEED)
        return _measure_assignments(evaluator, population)


def _measure_assignments(evaluator: Evaluator, assignments: PolicyAssignment) -> Row:
    episodes = evaluator.run_episodes(assignments, _EPISODE_COUNT, MEASUREMENT_SEED)
    feature_names = evaluator.task.feature_names
    chicken_hits = episodes.features[..., feature_names.index("chicken_hits")].ravel()
    tower_hits = episodes.features[..., feature_names.index("tower_hits")].ravel()
    total_hits = chicken_hits + tower_hits
    chicken_fraction = chicken_hits[total_hits > 0] / total_hits[total_hits > 0]
    mean_entropy_bits = (entr(chicken_fraction) + entr(1 - chicken_fraction)).mean() / np.log(2)
    return {
        SPECIALIZATION: 1 - mean_entropy_bits,
        "On chickens, %": 100 * ((chicken_fraction > 0.5).mean() + (chicken_fraction == 0.5).mean() / 2),
        RETURN: episodes.returns.mean(),
    }


def _measure_niches(families: Families) -> Table:
    table = {}
    for label, family in families.items():
        seconds = family.summary["seconds"]
        timing = {SECONDS: seconds, "1,000 steps/s": family.summary["steps"] / seconds / 1000}
        table[label] = measure_specialization(family) | timing
    with make_evaluator(families["ADAP"]) as evaluator:
        random_assignments = evaluator.assign_random_policy((_EPISODE_COUNT, evaluator.task.spec.agents))
        table["random"] = _measure_assignments(evaluator, random_assignments)
    return table


def _measure_adaptation(family: Family, budget: int = 200, strategy: Strategy = "gaussian-process") -> Row:
    envs = {"unchanged": "farmworld"} | {name: f"farmworld/{name}" for name in _ABLATIONS}
    return {
        column: adapt(family, env=env, budget=budget, strategy=strategy, episodes=320).winner.mean_return or 0
        for column, env in envs.items()
    }


def _measure_ablations(families: Families) -> Table:
    return {
        "ADAP": _measure_adaptation(families["ADAP"]),
        "ADAP, Algorithm 2": _measure_adaptation(families["ADAP"], strategy="evolution"),
        "ADAP, 50 episodes": _measure_adaptation(families["ADAP"], budget=50),
        **{label: _measure_adaptation(families[label]) for label in _ABLATION_BASELINES},
    }


def _measure_food_preference(family: Family) -> Row:
    latents = evaluate(family, episodes=200).latents
    above_floor = [latent for latent in latents if (latent.quality or 0) >= family.config["quality"]]
    chicken_percents = [
        100 * latent.features["chickens_eaten"] / (sum(latent.features.values()) or math.nan) for latent in above_floor
    ]
    return {
        "Above the floor": len(above_floor),
        "Most chicken, %": max(chicken_percents, default=math.nan),
        "Least chicken, %": min(chicken_percents, default=math.nan),
    }


def _adap_specializes_most(table: Table) -> bool:
    baselines = ("DIAYN", "DIAYN*", "plain")
    return all(table["ADAP"][SPECIALIZATION] > table[baseline][SPECIALIZATION] for baseline in baselines)


def _multiplicative_network_specializes_more(table: Table) -> bool:
    return table["ADAP"][SPECIALIZATION] > table[_CONCATENATION_RUN][SPECIALIZATION]


def _adap_leads_on_most_farms(table: Table) -> bool:
    win_count = sum(
        adap_return > max(table[baseline][farm] for baseline in _ABLATION_BASELINES)
        for farm, adap_return in table["ADAP"].items()
    )
    return win_count >= _MIN_FARMS_WON


EXPERIMENTS = {
    "niche": Experiment(
        question="Does a population split into chicken eaters and tower eaters, and does that raise its return?",
        protocol="1,000 held-out episodes with independent latents. Specialisation is 1 minus the entropy, in bits, of "
        "an agent episode's hits on the two foods; an episode with few hits scores high by chance, as the random row "
        "shows. Seconds and rates are for one core, and include compilation.",
        runs=make_variants(
            {"env": "farmworld/niche"},
            {
                "ADAP": {},
                _CONCATENATION_RUN: {"network.kind": "concatenation"},
                "DIAYN": {"method": "diayn"},
                "DIAYN*": {"method": "diayn-star"},
                "plain": {"method": "plain"},
            },
        ),
        measure=_measure_niches,
        claims=(
            Claim("ADAP", "ADAP specialises more than DIAYN, DIAYN* and plain", _adap_specializes_most),
            Claim(
                "ADAP",
                "The multiplicative network specialises more than concatenation",
                _multiplicative_network_specializes_more,
            ),
        ),
    ),
    "ablations": Experiment(
        question="With frozen weights, does a search find a member for each changed farm?",
        protocol="The best latent's return over 320 held-out episodes, after 200 episodes of the default search unless "
        "the row says otherwise. The maximum return is 20.",
        runs=make_variants(
            {"env": "farmworld/adaptable"},
            {"ADAP": {}, "DIAYN*": {"method": "diayn-star"}, "plain": {"method": "plain"}},
        ),
        measure=_measure_ablations,
        claims=(Claim("ADAP", "ADAP leads DIAYN* and plain on at least four of the six", _adap_leads_on_most_farms),),
    ),
    "hunter": Experiment(
        question="With the two foods as features, does DUPLEX on PPO give a hunter and a farmer?",
        protocol="Chickens as a percentage of the food eaten, among the members that meet the floor over 200 held-out "
        "episodes.",
        runs=make_variants(
            {
                "env": "farmworld",
                "method": "duplex",
                "features": ["chickens_eaten", "towers_eaten"],
                "network.head_gain": 1,
            },
            {"DUPLEX": {}, "floor 0.7": {"quality": 0.7}},
        ),
        measure=measure_each(_measure_food_preference),
    ),
}
